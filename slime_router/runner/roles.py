"""Who plays and who grades an episode. Each is a shell command, an async function, or `module:function`."""

import hashlib
import inspect
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from slime_router.core.errors import RouterError
from slime_router.runner.shell import anchored, own_files

ROLES = ("agent", "grader", "setup", "teardown", "group_grader")
FUNCTION_NAME = re.compile(r"[\w.]+:[\w.]+")


class Roles(Struct, kw_only=True):
    agent: Any
    grader: Any = None  # Without one, the agent returns its own reward.
    setup: Any = None
    teardown: Any = None
    group_grader: Any = None
    show: tuple[str, ...] = ()  # The fields of a task that an agent's command gets.
    timeout: float = 3600
    grader_timeout: float = 600  # Also for the setup and the teardown.
    policy_reward: float | None = None
    here: str = field(default_factory=lambda: str(Path.cwd()))  # The folder that has the scripts and the modules.

    def loaded(self, role: str) -> Any:
        """A function, a command with its scripts' full paths, or None."""
        given = getattr(self, role)
        if not isinstance(given, str):
            if given is not None and not callable(given):
                raise RouterError(f"the {role} must be a command or an async function, and not {given!r:.80}")
            return given
        if not FUNCTION_NAME.fullmatch(given.strip()):
            return anchored(given, Path(self.here))
        if self.here not in sys.path:
            sys.path.append(self.here)
        try:
            function = pkgutil.resolve_name(given.strip())
            inspect.signature(function).bind(None)
        except (ImportError, AttributeError, ValueError, TypeError) as error:
            raise RouterError(f"cannot use {given.strip()} as the {role}, which takes one argument: {error}") from None
        return function

    def digests(self) -> dict[str, str]:
        """Of each role that is given as text, and of each file that it names. This blocks."""
        found = {}
        for role in ROLES:
            given, loaded = getattr(self, role), self.loaded(role)
            if not isinstance(given, str):
                continue
            found[f"the {role}"] = given
            if isinstance(loaded, str):
                files = own_files(given, Path(self.here))
            else:
                files = [Path(inspect.getfile(sys.modules[loaded.__module__]))]
            found |= {str(file): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
        return found
