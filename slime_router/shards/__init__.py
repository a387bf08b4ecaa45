"""Several routers that act as one: who owns what, forwarding, merging and starting."""
