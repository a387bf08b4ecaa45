"""The one pipeline: prepare, place, execute, record. It names no engine's field."""
