"""The router as an ASGI app: its keys, routes and metrics, and running it under uvicorn."""
