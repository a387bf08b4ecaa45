"""The router's own routes. They hold no state: `Services` does."""
