"""The one pipeline: prepare, route, execute, record."""
