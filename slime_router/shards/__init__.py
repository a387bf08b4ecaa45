"""How the routers of one cluster reach each other. `cluster` starts them."""
