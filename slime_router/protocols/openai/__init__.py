"""OpenAI's APIs, and vLLM's token route, which has their shape."""
