"""What the router needs of a worker, whatever engine it runs."""

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from typing import Any, ClassVar, Literal, NamedTuple
from urllib.parse import quote

import msgspec
from msgspec import Struct

from slime_router.core.config import Config
from slime_router.core.errors import RouterError, WorkerError
from slime_router.core.pacing import Pacer
from slime_router.core.reply import Chunk, Parsed
from slime_router.core.request import Tool, WorkerRequest
from slime_router.core.sampling import Json, LogprobsMode
from slime_router.core.tasks import Background
from slime_router.web.client import HttpAnswer, HttpClient, json_headers
from slime_router.web.exchange import Exchange
from slime_router.web.json_body import decode_reply
from slime_router.web.relay import forwarded_headers, relay

Role = Literal["regular", "prefill", "decode"]

ABORT_SECONDS = 30
TOKENIZE_SECONDS = 10
METRICS_SECONDS = 10
SCORE_SECONDS = 600
# Routes with one of these in their name want the admin key, if the worker has one.
ADMIN_WORDS = ("weight", "lora", "memory", "cache", "pd_role", "corpora", "dumper")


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
    chat_template: str | None = None
    preferred_sampling_params: dict[str, Any] | None = None
    disaggregation_mode: str | None = None
    disaggregation_bootstrap_port: int | None = None
    incremental_streaming_output: bool = False
    skip_tokenizer_init: bool = False
    logprobs_mode: LogprobsMode = "tempered"
    # SGLang takes the mode from a variable of its environment, and does not report it.
    logprobs_mode_is_assumed: bool = False
    random_seed: int | None = None
    returns_sampling_mask: bool | None = None  # Only for an engine that decides this at its launch.
    returns_routed_experts: bool | None = None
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
    def most_tokens(self) -> int | None:
        """The most tokens in a prompt and its reply together.

        SGLang names its context length only if that was set by a flag.
        """
        limit = self.extras.get("max_req_input_len")
        if isinstance(limit, int) and limit > 0:
            return limit
        return self.context_length

    def is_older_than(self, release: str) -> bool:
        """False if the engine does not name its release, or was built from a commit that has none."""
        numbers = _release_numbers(self.extras.get("version"))
        return any(numbers) and numbers < _release_numbers(release)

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


def _release_numbers(release: object) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", str(release))[:3]]


class WorkerStatus(NamedTuple):
    version: str | None  # None if it does not say.
    paused: bool | None  # None if only `Engine.wait_until_running` can tell.
    adapters: dict[str, str] | None = None  # Their paths by name, the oldest first. None if it does not say.


class Load(Struct):
    """As the worker itself counts it, so with requests that did not come through the router."""

    running: int
    waiting: int
    kv_usage: float | None  # From 0 to 1, on its fullest rank.


class ProxiedState(Struct):
    """What the router keeps for a worker that cannot keep it itself."""

    version: str | None
    paused: bool
    adapters: dict[str, Json] = {}
    released: list[str] = []  # The parts of its GPU memory.


class Requirement(NamedTuple):
    module: str
    extra: str


class Control(NamedTuple):
    """A request that changes a worker, as the router's client sent it."""

    method: str
    path: str
    query: str
    body: bytes
    headers: dict[str, str]  # Other than keys. One may hold a signature of the body.
    seconds: float  # That the worker may take.


class Network:
    """What all engines share: connections, keys, and the event loop's time."""

    def __init__(self, config: Config, pacer: Pacer) -> None:
        self.http = HttpClient()
        self.headers = json_headers(config.worker_api_key)
        self.admin_key = config.worker_admin_key or config.worker_api_key
        self.admin_headers = json_headers(self.admin_key)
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

    name: ClassVar[str]  # As `POST /workers` takes it.
    title: ClassVar[str]  # As messages spell it.
    schemes: ClassVar[tuple[str, ...]] = ("http", "https")
    needs: ClassVar[Requirement | None] = None
    # Which of the requests that the router passes on unread it can take. Only SGLang can take those that generate.
    forwards: ClassVar[Literal["everything", "its own routes", "nothing"]] = "its own routes"
    streams_versions = True  # False if only the last chunk of a stream has a version.
    parses_replies: ClassVar[bool] = False
    scores_prompts: ClassVar[bool] = False
    scores_from_cache: ClassVar[bool] = False  # It need not read again what it is not asked to score.
    takes_salt: ClassVar[bool] = False
    has_abort_all: ClassVar[bool] = False  # A trainer can end all of its requests behind our back.
    is_router: ClassVar[bool] = False  # It stands before many workers, so its replies can go back to an older version.

    def __init__(self, address: str, network: Network) -> None:
        self.address = address
        self.network = network
        self.config = RuntimeConfig()
        self.declared_bootstrap_port: int | None = None

    @abstractmethod
    async def status(self) -> WorkerStatus:
        """Raises `NotAWorker` unless the server proves that it runs this engine. It must answer while paused."""

    @abstractmethod
    async def read_config(self) -> RuntimeConfig: ...

    @abstractmethod
    def generate(self, request: WorkerRequest, prefill: "Engine | None") -> AsyncGenerator[Chunk]:
        """The chunks of one attempt, the last of which has a `finish`. Closing it early lets go of the worker.

        With `prefill`, that worker reads the prompt and this one decodes; its failure is a `PrefillFailed`.
        """

    @abstractmethod
    async def abort(self, rid: str | None) -> HttpAnswer:
        """End one request, or all, so that each answers with what it has sampled."""

    @abstractmethod
    async def control(self, control: Control) -> HttpAnswer:
        """Carry out fleet control, which comes in SGLang's words. Raises a `RouterError` for what it cannot do."""

    @abstractmethod
    async def close(self) -> None:
        """Let go of its connections."""

    @property
    def kv_tokens(self) -> int:
        """How many tokens of past prompts each rank says that it can keep. 0 if none, or if it does not say."""
        return 0 if self.config.extras.get("disable_radix_cache") else self.config.max_total_num_tokens or 0

    def follow(self, control: Control) -> None:  # noqa: B027
        """Do the part of `control` that the router does in the worker's place. Every shard calls it afterwards."""

    def proxied_state(self) -> ProxiedState | None:
        """What `follow` has noted, for a shard that starts later."""
        return None

    def take_over(self, state: ProxiedState) -> None:  # noqa: B027
        """Begin with what another shard has kept."""

    async def wait_until_running(self) -> None:  # noqa: B027
        """Return once the worker would run a request: it is neither paused nor loading weights."""

    async def load(self) -> Load | None:
        return None

    async def tokenize(self, text: str) -> list[int] | None:
        """None if the worker cannot."""
        return None

    async def parse_reply(self, text: str, tools: list[Tool]) -> Parsed:
        """With the worker's own parsers. The calls are as they come, and not yet checked."""
        raise RouterError(f"a {self.title} worker cannot parse a reply")

    def prompt_length_in(self, error: WorkerError) -> int | None:
        """If it refused a request for passing the context: how long it says that the prompt is."""
        return None

    async def detokenize(self, ids: Sequence[int]) -> str:
        raise RouterError(f"a {self.title} worker cannot be used for scoring: use --model")

    async def score(self, ids: Sequence[int], adapter: str | None) -> list[float]:
        """The logprob of every token but the first, at temperature 1."""
        raise RouterError(f"a {self.title} worker cannot be used for scoring: use --model")

    async def forward(self, exchange: Exchange, body: bytes, prefill: "Engine | None") -> None:
        """Have the worker answer a client's request that the router does not record."""
        url = self.address + quote(exchange.scope["path"])
        await relay(exchange, self.network.http, url, self.headers_for(exchange), body)

    def headers_for(self, exchange: Exchange) -> dict[str, str]:
        """The client's, with our key in place of its own."""
        ours = self.network.headers
        if any(word in exchange.scope["path"] for word in ADMIN_WORDS):
            ours = self.network.admin_headers
        headers = forwarded_headers(exchange)
        if "Authorization" in ours:
            headers["Authorization"] = ours["Authorization"]
        return headers

    async def pass_on(self, control: Control) -> HttpAnswer:
        """Send fleet control just as it came."""
        url = f"{self.address}{control.path}?{control.query}".removesuffix("?")
        headers = control.headers | self.network.admin_headers
        return await self.network.http.call(control.method, url, headers, control.body, control.seconds)

    def prefill_endpoint(self) -> Json:
        """Where a decode worker finds this one's KV cache, if it must be told."""
        return {}

    async def metrics(self) -> HttpAnswer:
        return await self.get("/metrics", METRICS_SECONDS)

    async def get(self, path: str, seconds: float | None = None) -> HttpAnswer:
        network = self.network
        return await network.http.call(
            "GET", self.address + path, network.headers, None, seconds or network.check_seconds
        )

    async def post(self, path: str, body: Any, seconds: float | None, *, admin: bool = False) -> HttpAnswer:
        headers = self.network.admin_headers if admin else self.network.headers
        return await self.network.http.call("POST", self.address + path, headers, body, seconds)

    async def ask(self, path: str, body: Any, seconds: float = SCORE_SECONDS) -> Json:
        answer = await self.post(path, body, seconds)
        if answer.status != 200:
            raise WorkerError(*answer)
        return decode_reply(answer.body, Json)


def with_ids(fields: Json, name: str, ids: list[bytes]) -> list[bytes]:
    """A JSON body with spelled ids as one more field. It is in pieces, so that a long prompt is copied only once."""
    *pieces, last = filter(None, ids)
    return [msgspec.json.encode(fields)[:-1], b',"%b":[' % name.encode(), *pieces, last.removesuffix(b","), b"]}"]


def spliced_experts(prefilled: bytes, decoded: bytes) -> bytes:
    """The prefill worker's rows, which are the prompt's, and then the decode worker's. None without the first."""
    if not prefilled:
        return b""
    return prefilled + decoded[len(prefilled) :]
