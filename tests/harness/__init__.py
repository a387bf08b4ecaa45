"""What the tests run on: a scripted worker that notes what it samples, and routers on loopback."""
