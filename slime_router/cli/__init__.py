"""The `slime-router` command."""

import os
import sys
from importlib.metadata import version

from cyclopts import App, Parameter
from cyclopts.config import Env

from slime_router.cli.bench import bench
from slime_router.cli.demo import demo
from slime_router.cli.export import export
from slime_router.cli.run import run
from slime_router.cli.serve import serve, worker
from slime_router.cli.verify import verify
from slime_router.cli.view import view
from slime_router.errors import RouterError

app = App(
    name="slime-router",
    help="A token-exact rollout proxy between RL trainers and inference workers.",
    version=lambda: version("slime-router"),
    default_parameter=Parameter(negative=(), consume_multiple=True),
    result_action="return_value",
)
app.command(serve, config=Env("SLIME_ROUTER_", command=False))
for command in (run, demo, worker, export, view, verify, bench):
    app.command(command, version_flags=())


def _tidy_environment() -> None:
    """A variable loses the whitespace around its value, and an empty one counts as unset."""
    for name, value in list(os.environ.items()):
        if not name.startswith("SLIME_ROUTER_"):
            continue
        if value.strip():
            os.environ[name] = value.strip()
        else:
            del os.environ[name]


def main() -> None:
    _tidy_environment()
    try:
        sys.exit(app())
    except RouterError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
