"""What an agent and a grader are given, and what a grader gives back."""

import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from slime_router.core.session_settings import LARGEST_REWARD
from slime_router.runner.tasks import Task

PASSING_REWARD = 1.0
TIMEOUT = "timeout"


class Endpoint(NamedTuple):
    url: str  # Anthropic's SDK takes this one,
    api_key: str

    @property
    def base_url(self) -> str:
        """And OpenAI's this one."""
        return f"{self.url}/v1"


@dataclass(frozen=True)
class Episode:
    """One try of one member of a group."""

    session_id: str
    url: str
    api_key: str
    prompt: Any  # Text or messages, as in the task.
    task: Task
    pass_number: int  # From 1.
    folder: Path  # Where to put files, once you have made it. It is kept only if the episode fails.

    @property
    def base_url(self) -> str:
        return Endpoint(self.url, self.api_key).base_url

    @property
    def messages(self) -> list[dict[str, Any]]:
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else list(self.prompt)


@dataclass(frozen=True)
class Attempted:
    """What an agent has done, for its grader."""

    episode: Episode
    output: Any  # What the agent returned; None if it raised or timed out.
    status: str  # `0`, `timeout`, or else `1` for an exception or a command's exit status.
    judge: Endpoint | None  # A session that never trains, if the router has a frozen model.

    @property
    def task(self) -> Task:
        return self.episode.task


Agent = Callable[[Episode], Awaitable[Any]]
Grader = Callable[[Attempted], Awaitable[Any]]


class Crashed(Exception):
    """A command has ended badly. Its message says how, and no traceback would add to that."""

    def __init__(self, message: str, status: str = "1") -> None:
        super().__init__(message)
        self.status = status


class Grade(Struct):
    reward: float
    parts: dict[str, float] | None = None


def grade_in(value: Any) -> Grade:
    """Raises `Crashed` unless it is a number, or has a `reward` and perhaps `parts`."""
    given = value if isinstance(value, Mapping) else {"reward": value}
    try:
        parts = {str(name): float(part) for name, part in (given.get("parts") or {}).items()}
        grade = Grade(
            float(given["reward"]), {name: part for name, part in parts.items() if math.isfinite(part)} or None
        )
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        grade = Grade(math.nan)
    if not all(abs(one) <= LARGEST_REWARD for one in (grade.reward, *(grade.parts or {}).values())):
        raise Crashed(f'{value!r:.200} is no reward: give a finite number, or {{"reward": 1, "parts": {{...}}}}')
    return grade


class Result(Struct, omit_defaults=True):
    """How a member of a group has ended: with a `grade`, or else with a `failure`."""

    grade: Grade | None = None
    failure: str = ""
    timed_out: bool = False
    tokens: int = 0  # Sampled.
    takes_lowest: bool = False  # Its grade is 0 or its group's lowest, whichever is lower.

    def reward_body(self, session: str) -> dict[str, Any]:
        ending = msgspec.to_builtins(self.grade) if self.grade else {"failed": True, "policy_reward": None}
        return {"session_id": session, "timed_out": self.timed_out, **ending}
