"""The trainers' own packages, from `scripts/trainers`."""

import functools
import subprocess
import sys

from tests.harness import ROOT


@functools.cache
def folder():
    return subprocess.check_output([ROOT / "scripts/trainers"], text=True).strip()


def put_on_path():
    if folder() not in sys.path:
        sys.path.append(folder())
