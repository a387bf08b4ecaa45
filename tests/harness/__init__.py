"""What the tests run on: a scripted worker that notes what it samples, and routers on loopback."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"
