"""The router's own routes, its keys and its viewer."""
