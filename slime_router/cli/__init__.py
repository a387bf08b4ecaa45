"""The `slime-router` command."""

import os
import sys
from importlib.metadata import version
from typing import Any

from cyclopts import App, Parameter
from cyclopts.config import Env

from slime_router.core.errors import RouterError

app = App(
    name="slime-router",
    help="A token-exact rollout proxy between RL trainers and inference workers.",
    version=lambda: version("slime-router"),
    default_parameter=Parameter(negative=(), consume_multiple=True),
    result_action="return_value",
)
# A command's module is imported only when that command runs.
COMMANDS = {
    "serve": "Run the router.",
    "run": "Run an agent on tasks, in groups, and give the rewards. The same command goes on where it stopped.",
    "demo": "Run multi-turn rollouts through a weight update, and show what a trainer gets.",
    "worker": "Run a small worker that speaks SGLang's protocol.",
    "export": "Write trajectories to a file.",
    "view": "Open a data folder in the viewer, read-only. It needs no worker and no model.",
    "verify": "Score an export again. Exits with 1 unless every recorded logprob is judged and agrees.",
    "check": "Play a few small rollouts on every worker, and exit with 1 if a run would give wrong rows.",
    "bench": "Measure hit rates, overhead and scaling on this machine.",
}
for name, summary in COMMANDS.items():
    options: dict[str, Any] = (
        {"config": Env("SLIME_ROUTER_", command=False)} if name == "serve" else {"version_flags": ()}
    )
    app.command(f"slime_router.cli.{name}:{name}", name=name, help=summary, **options)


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
