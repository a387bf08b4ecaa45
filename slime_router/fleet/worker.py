"""One worker, as the router knows it."""

import math
import time
import uuid
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import msgspec
from msgspec import Struct

from slime_router.core.versions import DEFAULT
from slime_router.engines.base import Engine, Load, ProxiedState, Role, RuntimeConfig
from slime_router.fleet.rids import Rids

State = Literal["healthy", "paused", "stale", "down"]

MAX_SALTS = 8192


class Registration(Struct):
    """How a worker was announced. The store keeps these by field name."""

    url: str
    role: Role | None = None
    bootstrap_port: int | None = None
    remembered: bool = False  # It came through a route, and so is kept in the store.
    engine: str | None = None  # None to detect it.
    # From another shard or from the store, until the worker has joined.
    proxied_state: ProxiedState | None = msgspec.field(default=None, name="kept")
    frozen_model: str | None = None
    hf_checkpoint: str | None = None  # That model's tokenizer, if its workers do not name one that the router can load.


def registration_of(flag: str) -> Registration:
    """Read one of `--worker-urls`, which is `URL`, or `NAME=URL` for a frozen model."""
    name, _, url = flag.rpartition("=")
    return Registration(url.strip(), frozen_model=name.strip() or None)


class RunningAttempt(Protocol):
    """An attempt on a worker."""

    began: float
    watches_version: bool  # It must know soon when the worker's version changes.
    is_running: bool
    was_aborted: bool

    def end(self, why: str) -> None:
        """Stop waiting for it."""

    def resend(self) -> None:
        """Have it sent again, which is no failure of its own."""


class Pace:
    """A worker's recent seconds per token."""

    # It is believed after this many replies, and for this many seconds after the last.
    SAMPLES = 2
    SECONDS = 30
    DECAY = 0.8
    # Added to the time of every reply, so that jitter between very quick ones does not look like slowness.
    JITTER_SECONDS = 0.01

    def __init__(self) -> None:
        self._seconds = 0.0
        self._tokens = 0.0
        self._samples = 0
        self._sampled_at = -math.inf

    def note(self, seconds: float, tokens: float) -> None:
        now = time.monotonic()
        if now - self._sampled_at >= self.SECONDS + seconds:
            self._seconds = self._tokens = self._samples = 0
        self._seconds = self.DECAY * self._seconds + seconds + self.JITTER_SECONDS
        self._tokens = self.DECAY * self._tokens + tokens
        self._samples += 1
        self._sampled_at = now

    def at(self, now: float) -> float | None:
        if self._samples < self.SAMPLES or now - self._sampled_at >= self.SECONDS:
            return None
        return self._seconds / self._tokens


@dataclass(eq=False)
class Worker:
    address: str  # Its URL in our one spelling.
    registration: Registration
    engine: Engine

    identified: bool = False  # Until then, `engine` is only a placeholder.
    alive: bool = False
    failures: int = 0  # Failed checks in a row.
    problem: str | None = None  # Why the last one failed.
    is_unfit: bool = False  # That problem is in how it was launched.
    suspicions: int = 0  # Failed requests whose check of this worker is still under way.
    serves_the_model: bool | None = None  # As it was found when it last joined.
    tokenizer_agrees: bool | None = None
    paused: bool = False
    reports_pause: bool = True  # Else only a probe can tell.
    paused_at: float = 0.0  # When it was first seen in this pause.
    resumed_at: float = -math.inf  # When it was last seen to end a pause.

    version: str = DEFAULT
    version_at: float = -math.inf  # When we heard of that version.
    reported_version: str | None = None  # In its last check, which can lag behind replies.
    caught_up: bool = False  # It has had the fleet's version since it last joined or went back.
    adapters: dict[str, str] | None = None  # As in its last `Status`.
    wants_media_as_text: bool = False
    gives_spans: bool = False  # Its last reply said which tokens had which version.

    attempts: dict[str, RunningAttempt] = field(default_factory=dict)  # By rid.
    by_rank: Counter[int | None] = field(default_factory=Counter)
    elsewhere: int = 0  # In flight from other shards.
    reported_load: Load | None = None
    pace: Pace = field(default_factory=Pace)
    prompt_tokens: int = 0
    cached_tokens: int = 0  # Of those, as it has reported.
    _other_requests: int = 0
    rids: Rids = field(default_factory=Rids)
    salted_since: OrderedDict[object, str] = field(default_factory=OrderedDict)

    @property
    def id(self) -> str:
        """The same on every shard."""
        return str(uuid.uuid5(uuid.NAMESPACE_URL, self.address))

    @property
    def url(self) -> str:
        """As it was registered."""
        return self.registration.url if "://" in self.registration.url else self.address

    @property
    def config(self) -> RuntimeConfig:
        return self.engine.config

    @property
    def role(self) -> Role:
        return self.registration.role or self.config.role

    @property
    def ranks(self) -> Sequence[int | None]:
        return range(self.config.ranks) if self.config.ranks > 1 else [None]

    @property
    def usable(self) -> bool:
        return self.alive and self.caught_up

    @property
    def state(self) -> State:
        if not self.alive:
            return "down"
        if not self.caught_up:
            return "stale"
        if self.paused:
            return "paused"
        return "healthy"

    @property
    def load(self) -> int:
        return len(self.attempts) + self._other_requests + self.elsewhere

    def begin(self, rid: str, attempt: RunningAttempt, rank: int | None) -> None:
        self.attempts[rid] = attempt
        self.rids.add(rid)
        self.by_rank[rank] += 1

    def end(self, rid: str, rank: int | None) -> None:
        self.by_rank[rank] -= 1
        self.rids.remove(rid)
        del self.attempts[rid]

    def first_version_under(self, salt: object, version: str) -> str:
        """No KV under a salt is older than the version under which that salt was first sent."""
        if salt in self.salted_since:
            self.salted_since.move_to_end(salt)
        elif len(self.salted_since) >= MAX_SALTS:
            self.salted_since.popitem(last=False)
        return self.salted_since.setdefault(salt, version)

    @contextmanager
    def occupied(self, rank: int | None = None) -> Iterator[None]:
        """Count a request towards the load although it is not an attempt, or not yet."""
        self._other_requests += 1
        self.by_rank[rank] += 1
        try:
            yield
        finally:
            self.by_rank[rank] -= 1
            self._other_requests -= 1

    def describe(self) -> dict[str, Any]:
        described = {
            "id": self.id,
            "url": self.url,
            "engine": self.engine.name if self.identified else self.registration.engine,
            "worker_type": self.role,
            "state": self.state,
            "problem": self.problem,
            "is_healthy": self.usable,
            "load": self.load,
            "reported_load": self.reported_load,
            "cached_share": self.cached_tokens / self.prompt_tokens if self.prompt_tokens else None,
            "weight_version": self.version,
            "tokenizer_agrees": self.tokenizer_agrees,
            "kv_tokens": self.engine.kv_tokens,
            "config": self.config,
        }
        if self.registration.frozen_model:
            described["frozen_model"] = self.registration.frozen_model
        if self.role == "prefill":
            described |= self.engine.prefill_endpoint()
        return described
