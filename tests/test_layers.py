"""The shape of the code. `lint-imports` checks the direction of imports."""

import ast
import json
import subprocess
import sys
from collections import defaultdict

import pytest

from tests.harness import ROOT

SERVER = ["fastapi", "slime_router.server", "transformers", "uvicorn"]


@pytest.mark.parametrize(
    ("statement", "loaded"),
    [
        ("from slime_router import AsyncClient, Client, Runner, collate", []),
        ("import slime_router.integrations.slime, slime_router.integrations.miles", []),
        ("import slime_router.cli.run, slime_router.cli.serve", []),
        ("from slime_router import SlimeRouter", ["fastapi", "slime_router.server", "uvicorn"]),
    ],
)
def test_only_the_server_loads_the_server(statement, loaded):
    program = f"{statement}; import json, sys; print(json.dumps([name for name in {SERVER} if name in sys.modules]))"
    assert json.loads(subprocess.check_output([sys.executable, "-c", program])) == loaded


def test_two_classes_share_a_name_only_in_two_engines():
    places = defaultdict(list)
    for path in (*(ROOT / "slime_router").rglob("*.py"), *(ROOT / "radix").glob("*.py")):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef):
                places[node.name].append(path.parent.name)
    shared = {name: set(packages) for name, packages in places.items() if len(packages) > 1}
    assert shared == {name: {"engines"} for name in shared} != {}
