"""One generation: prepare its prompt, run attempts, record the turn. It names no engine's field."""
