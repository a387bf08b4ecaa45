"""What the router needs of a worker, whatever engine it runs."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec
from msgspec import Struct

from slime_router.config import Config
from slime_router.generation import Chunk, Json, WorkerRequest
from slime_router.pacing import Pacer
from slime_router.tasks import Background
from slime_router.web.client import Answer, HttpClient, json_headers
from slime_router.web.exchange import Exchange

Role = Literal["regular", "prefill", "decode"]

ABORT_SECONDS = 30
TOKENIZE_SECONDS = 10
METRICS_SECONDS = 10
SCORE_SECONDS = 600


class RuntimeConfig(Struct, kw_only=True):
    """What a worker says of itself when it joins, as `GET /workers` shows it. None where it does not say."""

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

    @property
    def capacity(self) -> int:
        """The most requests that it runs at once, or 0 if it does not say."""
        return self.max_running_requests or 0

    @property
    def model_names(self) -> list[str]:
        """The names under which its tokenizer may be found, the likeliest first."""
        names = (self.tokenizer_path, self.model_path, self.served_model_name)
        return list(dict.fromkeys(filter(None, names)))

    @property
    def role(self) -> Role:
        match self.disaggregation_mode:
            case "prefill":
                return "prefill"
            case "decode":
                return "decode"
        return "regular"


class Status(NamedTuple):
    version: str | None  # None if it does not say.
    paused: bool | None  # None if only `Engine.wait_until_running` can tell.


class Control(NamedTuple):
    """A request that changes a worker, as the router's client sent it."""

    method: str
    path: str
    query: str
    body: bytes
    seconds: float  # That the worker may take.


class Network:
    """What all engines share: connections, keys, and the event loop's time."""

    def __init__(self, config: Config, pacer: Pacer) -> None:
        self.http = HttpClient()
        self.headers = json_headers(config.worker_api_key)
        self.admin_headers = json_headers(config.worker_admin_key or config.worker_api_key)
        self.check_seconds = min(max(config.health_check_interval, 2), 20)
        self.background = Background()
        self.pacer = pacer

    async def close(self) -> None:
        await self.background.close()
        await self.http.close()


class Engine(ABC):
    """The router's connection to one worker.

    A method raises `Unreachable` if the worker gives no sound answer, and `WorkerError` if it answers with an error.
    """

    name: ClassVar[str]

    def __init__(self, address: str, network: Network) -> None:
        self.address = address
        self.network = network
        self.config = RuntimeConfig()
        self.declared_bootstrap_port: int | None = None

    @abstractmethod
    async def status(self) -> Status:
        """Raises `NotAWorker` unless the server proves that it runs this engine. It must answer while paused."""

    @abstractmethod
    async def read_config(self) -> RuntimeConfig: ...

    @abstractmethod
    async def wait_until_running(self) -> None:
        """Return once the worker is not paused. It is called only if `status` cannot say."""

    @abstractmethod
    def generate(self, request: WorkerRequest, prefill: "Engine | None") -> AsyncGenerator[Chunk]:
        """The chunks of one attempt, the last of which has a `finish`. Closing it early lets go of the worker.

        With `prefill`, that worker reads the prompt and this one decodes; its failure is a `PrefillFailed`.
        """

    @abstractmethod
    async def abort(self, rid: str | None) -> Answer:
        """End one request, or all, so that each answers with what it has sampled."""

    @abstractmethod
    async def control(self, control: Control) -> Answer: ...

    @abstractmethod
    async def tokenize(self, text: str) -> list[int] | None:
        """None if the worker cannot."""

    @abstractmethod
    async def detokenize(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    async def score(self, ids: Sequence[int]) -> list[float]:
        """The logprob of every token but the first, at temperature 1."""

    @abstractmethod
    async def forward(self, exchange: Exchange, body: bytes, prefill: "Engine | None") -> None:
        """Have the worker answer a client's request that the router does not record."""

    @abstractmethod
    def close(self) -> None:
        """Let go of idle connections."""

    def prefill_endpoint(self) -> Json:
        """Where a decode worker finds this one's KV cache, if it must be told."""
        return {}

    async def metrics(self) -> Answer:
        return await self.get("/metrics", METRICS_SECONDS)

    async def get(self, path: str, seconds: float | None = None) -> Answer:
        network = self.network
        return await network.http.call(
            "GET", self.address + path, network.headers, None, seconds or network.check_seconds
        )

    async def post(self, path: str, body: Any, seconds: float | None, *, admin: bool = False) -> Answer:
        headers = self.network.admin_headers if admin else self.network.headers
        return await self.network.http.call("POST", self.address + path, headers, body, seconds)


def with_ids(fields: Json, name: str, ids: list[bytes]) -> list[bytes]:
    """A JSON body with spelled ids as one more field. It is in pieces, so that a long prompt is copied only once."""
    *pieces, last = filter(None, ids)
    return [msgspec.json.encode(fields)[:-1], b',"%b":[' % name.encode(), *pieces, last.removesuffix(b","), b"]}"]
