"""The embedded worker: a server that speaks SGLang's protocol."""
