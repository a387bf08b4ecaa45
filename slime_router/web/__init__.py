"""HTTP plumbing, for both sides of the router. It knows no protocol and no engine."""
