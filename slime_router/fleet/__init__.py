"""Workers: their health, their versions, and which one gets a request."""
