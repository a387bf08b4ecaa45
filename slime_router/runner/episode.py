"""What an agent and a grader are given, and what a grader gives back."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from slime_router.core.sampling import Json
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
    task_id: str = ""  # The task's own `id`, or else its number.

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
    messages: list[Json] = field(default_factory=list)  # Of the chat that the episode ended on,
    tools: list[Json] = field(default_factory=list)  # and its tools.

    @property
    def task(self) -> Task:
        return self.episode.task


@dataclass(frozen=True)
class AttemptedGroup:
    """What a group's agents have done, for its group grader."""

    task: Task
    episodes: list[Json]  # Each has `messages`, `tools`, the agent's `status`, and any grader's `reward`.
    folder: Path
    judge: Endpoint | None = None


class Retry(Exception):
    """Raise this when the infrastructure has failed, such as a sandbox or a judge, so that the step is tried again."""


class Crashed(Exception):
    """A command has ended badly. Its message says how, and no traceback would add to that."""

    def __init__(self, message: str, status: str = "1") -> None:
        super().__init__(message)
        self.status = status


class Grade(Struct):
    reward: float
    parts: dict[str, float] | None = None
    metadata: Json | None = None


def grade_in(value: Any) -> Grade:
    """Raises `Crashed` unless it is a number, or has a `reward` and perhaps `parts` and `metadata`."""
    given = value if isinstance(value, Mapping) else {"reward": value}
    try:
        parts = {str(name): float(part) for name, part in (given.get("parts") or {}).items()}
        parts = {name: part for name, part in parts.items() if math.isfinite(part)}
        metadata = {**(given.get("metadata") or {})}
        grade = Grade(float(given["reward"]), _as_json(parts) or None, _as_json(metadata) or None)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        grade = Grade(math.nan)
    if not all(abs(one) <= LARGEST_REWARD for one in (grade.reward, *(grade.parts or {}).values())):
        raise Crashed(f'{value!r:.200} is no reward: give a finite number, or {{"reward": 1, "parts": {{...}}}}')
    return grade


def _as_json(value: object) -> Any:
    """A grader may give what JSON or UTF-8 cannot hold."""
    return json.loads(json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace"))


class Result(Struct, omit_defaults=True):
    """How a member of a group has ended. With neither a `grade` nor a `failure`, its reward is left to others."""

    grade: Grade | None = None
    failure: str = ""
    timed_out: bool = False
    tokens: int = 0  # Sampled.
    takes_lowest: bool = False  # Its grade is 0 or its group's lowest, whichever is lower.
    status: str = "0"  # The agent's.
    versions: list[str] = []  # Of the weights that sampled.
    awaits_group: bool = False  # A group grader has yet to grade it.

    def reward_fields(self, labels: Json) -> Json:
        """For `POST /rewards`. `labels` is the session's metadata, which the grader's is added to."""
        if self.grade is None:
            return {"failed": True, "policy_reward": None, "timed_out": self.timed_out}
        metadata = self.grade.metadata and self.grade.metadata | labels
        return {
            "reward": self.grade.reward,
            "parts": self.grade.parts,
            "metadata": metadata,
            "timed_out": self.timed_out,
        }
