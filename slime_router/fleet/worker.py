"""One SGLang server, as the router knows it."""

import asyncio
import math
import time
import uuid
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import urlsplit

from msgspec import Struct

from radix.versions import DEFAULT
from slime_router.errors import RouterError
from slime_router.fleet.connection import Endpoint

Role = Literal["regular", "prefill", "decode"]

DEFAULT_BOOTSTRAP_PORT = 8998
MAX_SPOILED_RIDS = 8192
# A worker's pace is believed after this many replies, and for this many seconds after the last.
PACE_SAMPLES = 2
PACE_SECONDS = 30
# Added to the time of every reply, so that jitter between very quick ones does not look like slowness.
JITTER_SECONDS = 0.01
EXTRAS = ("version", "tp_size", "pp_size", "ep_size", "page_size", "max_req_input_len", "max_queued_requests", "dtype",
          "enable_lora", "enable_return_routed_experts", "speculative_algorithm", "model_type")  # fmt: skip


def base_url(url: str) -> str:
    """One spelling for the ways that people type a worker's address."""
    scheme, _, rest = url.strip().rpartition("://")
    address, slash, path = rest.partition("/")
    if address.count(":") > 1 and not address.startswith("["):
        host, _, port = address.rpartition(":")
        address = f"[{host}]:{port}"
    base = f"{scheme.lower() or 'http'}://{address.lower()}{slash}{path}".rstrip("/")
    if slash and base.endswith("/v1"):
        base = base.removesuffix("/v1")  # As people give it to OpenAI's SDK.
    try:
        parts = urlsplit(base)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and base.isprintable()
    except ValueError:
        valid = False
    if not valid or " " in base or "," in base:
        raise RouterError(f"{url!r} is not a worker URL; expected something like http://host:port")
    return base


class RuntimeConfig(Struct, kw_only=True):
    """What a worker says of itself when it joins. None where it does not say."""

    model_path: str | None = None
    tokenizer_path: str | None = None
    served_model_name: str | None = None
    max_total_num_tokens: int | None = None
    max_running_requests: int | None = None
    max_prefill_tokens: int | None = None
    context_length: int | None = None
    dp_size: int = 1
    attn_dp_size: int = 1
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    disaggregation_mode: str | None = None
    disaggregation_bootstrap_port: int | None = None
    incremental_streaming_output: bool = False
    skip_tokenizer_init: bool = False
    extras: dict[str, Any] = {}

    @property
    def ranks(self) -> int:
        """Data-parallel ranks. A server is split in only one of the two ways."""
        return max(self.dp_size, self.attn_dp_size)


@dataclass(eq=False)
class Worker:
    url: str  # As it was registered.
    base: str
    generate: Endpoint
    declared_role: Role | None = None
    declared_bootstrap_port: int | None = None
    config: RuntimeConfig = field(default_factory=RuntimeConfig)
    alive: bool = False
    problem: str | None = None  # Why its last check failed.
    paused: bool = False
    reports_pause: bool = True  # It has `/ready`, which SGLang 0.5.16 lacks.
    pause_probe: "asyncio.Task[None] | None" = None
    resumed_at: float = -math.inf  # When it was last seen to end a pause.
    gives_spans: bool = False  # A reply of its has said which tokens had which weight version.
    remembered: bool = False  # It was registered through a route, and so is kept in the store.
    failures: int = 0
    checked_at: float = -math.inf
    version: str = DEFAULT
    version_at: float = -math.inf
    reported_version: str | None = None  # By `/model_info`, which can lag behind replies.
    caught_up: bool = False  # It has had the fleet's version since it last joined or went back.
    tokenizer_agrees: bool | None = None
    # For each attempt in flight, a way to end it.
    attempts: set[Callable[[str], None]] = field(default_factory=set)
    rids_in_use: set[str] = field(default_factory=set)
    spoiled_rids: OrderedDict[str, None] = field(default_factory=OrderedDict)
    by_rank: Counter[int | None] = field(default_factory=Counter)
    watchers: int = 0  # Attempts that must know soon when its version changes.
    elsewhere: int = 0  # In flight from other shards.
    _others: int = 0
    _seconds: float = 0
    _tokens: float = 0
    _samples: int = 0
    _sampled_at: float = -math.inf

    @property
    def id(self) -> str:
        """The same on every shard."""
        return str(uuid.uuid5(uuid.NAMESPACE_URL, self.base))

    @property
    def role(self) -> Role:
        if self.declared_role:
            return self.declared_role
        mode = self.config.disaggregation_mode
        return "prefill" if mode == "prefill" else "decode" if mode == "decode" else "regular"

    @property
    def bootstrap(self) -> dict[str, Any]:
        host = urlsplit(self.base).hostname or ""
        port = self.declared_bootstrap_port or self.config.disaggregation_bootstrap_port or DEFAULT_BOOTSTRAP_PORT
        return {"bootstrap_host": f"[{host}]" if ":" in host else host, "bootstrap_port": port}

    @property
    def load(self) -> int:
        return len(self.attempts) + self._others + self.elsewhere

    @contextmanager
    def occupied(self) -> Iterator[None]:
        """Count a request towards the load although it is not an attempt, or not yet."""
        self._others += 1
        try:
            yield
        finally:
            self._others -= 1

    @property
    def state(self) -> str:
        return "down" if not self.alive else "stale" if not self.caught_up else "paused" if self.paused else "healthy"

    def spoil_rid(self, rid: str) -> None:
        """The worker may still hold state under this rid, so no later request may have it."""
        self.spoiled_rids[rid] = None
        if len(self.spoiled_rids) > MAX_SPOILED_RIDS:
            self.spoiled_rids.popitem(last=False)

    def note_pace(self, seconds: float, tokens: float) -> None:
        now = time.monotonic()
        decay = 0.8 if now - self._sampled_at < PACE_SECONDS + seconds else 0
        self._seconds, self._tokens = decay * self._seconds + seconds + JITTER_SECONDS, decay * self._tokens + tokens
        self._samples, self._sampled_at = self._samples + 1 if decay else 1, now

    def pace(self, now: float) -> float | None:
        """Recent seconds per token."""
        known = self._samples >= PACE_SAMPLES and now - self._sampled_at < PACE_SECONDS
        return self._seconds / self._tokens if known else None

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "url": self.url,
            "worker_type": self.role,
            "state": self.state,
            "problem": self.problem,
            "is_healthy": self.alive and self.caught_up,
            "load": self.load,
            "weight_version": self.version,
            "tokenizer_agrees": self.tokenizer_agrees,
            **(self.bootstrap if self.role == "prefill" else {}),
            "config": self.config,
        }
