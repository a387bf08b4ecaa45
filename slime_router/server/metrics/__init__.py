"""The router's figures over all shards, for `/stats`, `/metrics` and the viewer."""
