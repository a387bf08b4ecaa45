"""The router's settings."""

import os
from dataclasses import dataclass, fields
from ipaddress import ip_network
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec

from radix.clock import MAX_SHARDS
from slime_router.core.errors import RouterError
from slime_router.core.keys import clean_key

OnAbort = Literal["auto", "resume", "update", "restart", "return"]
ON_ABORT: tuple[OnAbort, ...] = get_args(OnAbort)
Policy = Literal["cache_aware", "rollout_aware", "least_loaded", "round_robin", "consistent_hashing"]
ReplyFormat = Literal["auto", "none", "hermes", "qwen_xml", "glm", "deepseek", "deepseek_v31", "deepseek_v4", "gemma4",
                      "gpt_oss", "kimi", "lfm2", "llama3", "mistral", "mistral_list", "olmo3"]  # fmt: skip
History = Literal["template", "append"]
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # For the demo, the embedded worker and the benchmarks.
MB = 2**20
LEAST_DISK_MB = 2  # An empty store's tables take a third of that.
LISTS = ("worker_urls", "trusted_networks", "image_hosts")
MAY_BE_ZERO = ("port", "drain_timeout")

# What slime and miles call our settings.
TRAINER_NAMES = {
    "hf_checkpoint": "hf_checkpoint",
    "host": "sglang_router_ip",
    "port": "sglang_router_port",
    "health_check_interval": "rollout_health_check_interval",
}


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def state_folder() -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME", "").strip() or "~/.local/state").expanduser()
    return state.resolve() / "slime-router"


@dataclass(frozen=True, kw_only=True)
class Config:
    host: str = "127.0.0.1"
    """Address to listen on."""
    port: int = 30000
    """Port to listen on."""
    hf_checkpoint: str | None = None
    """Model name or folder, for its tokenizer and chat template. Default: the first worker's."""
    trust_remote_code: bool = False
    """Let a model without a tokenizer.json run its own tokenizer code."""
    worker_urls: tuple[str, ...] = ()
    """Workers to register at start, as http:// or grpc:// URLs separated by spaces or commas."""
    on_abort: OnAbort = "auto"
    """What to do with an aborted generation."""
    max_attempts: int = 5
    """Aborts under one weight version after which a generation is returned as far as it got."""
    timeout: float | None = None
    """Seconds that one attempt may take. Default: no limit."""
    accept_raw_logprobs: bool = False
    """The trainer wants logprobs from before temperature and penalties, where workers give those."""
    policy: Policy = "rollout_aware"
    """How a worker is chosen."""
    stream_interval: int = 64
    """Tokens in each streamed event, unless the request says otherwise."""
    health_check_interval: float = 30.0
    """Seconds between checks of a healthy worker."""
    health_check_failure_threshold: int = 3
    """Failed checks in a row after which a worker's requests are moved."""
    max_cache_mb: float = 4096
    """Memory for recorded turns. The store has the rest."""
    data_dir: str | None = None
    """Folder of the store. Default: one for this command, under XDG_STATE_HOME."""
    max_disk_mb: float | None = None
    """Size of each shard's store. Default: a quarter of the free space, up to 100 GB, or 10 without --data-dir."""
    history: History = "template"
    """Chat history: as the template renders it, or as it was sampled."""
    chat_template: str | None = None
    """Jinja file to use instead of the model's chat template."""
    reply_format: ReplyFormat = "auto"
    """How the model writes tool calls and reasoning."""
    api_key: str | None = None
    """Key for generation."""
    admin_key: str | None = None
    """Key for every route."""
    trusted_networks: tuple[str, ...] = ()
    """Addresses or CIDR networks from which a request without any key counts as the admin's."""
    image_hosts: tuple[str, ...] = ()
    """Hosts whose URLs agents may give as images. Default: only data: URLs."""
    worker_api_key: str | None = None
    """Key that the router sends to workers."""
    worker_admin_key: str | None = None
    """Key that the router sends to workers' control routes. Default: --worker-api-key."""
    max_body_mb: float = 256
    """Largest request body."""
    max_prompt_mb: float = 16
    """Longest text that is tokenized."""
    max_json_values: int = 4_000_000
    """Most values in a request's JSON, other than the ids of /generate. An eighth may be lists, objects or strings."""
    max_nesting: int = 64
    """Deepest JSON nesting in a request."""
    max_batch: int = 4096
    """Most generations in one request: prompts times n."""
    max_session_id_length: int = 512
    """Longest session id."""
    max_in_flight: int = 65_536
    """Most generations at once. The limit on open files may allow fewer."""
    drain_timeout: float = 30.0
    """Seconds for which requests in flight may go on after SIGTERM."""
    shards: int = 1
    """Router processes, on consecutive ports."""
    ray_address: str | None = None
    """Ray cluster for the shards. Default: child processes on this machine."""
    no_process_tuning: bool = False
    """Leave the process's garbage collector, malloc, thread switching and file limit as they are."""
    verbose: bool = False
    """Log every turn, without its text."""

    def __post_init__(self) -> None:
        self._tidy()
        for field in fields(self):
            value = getattr(self, field.name)
            if type(value) not in (int, float) or value > 0:
                continue
            if value != 0 or field.name not in MAY_BE_ZERO:
                raise RouterError(f"{flag(field.name)} must be positive, not {value}")
        if self.max_disk_mb is not None and self.max_disk_mb < LEAST_DISK_MB:
            raise RouterError(f"--max-disk-mb must be at least {LEAST_DISK_MB}, or an empty store would nearly fill it")
        if self.port + self.shards > 65536:
            raise RouterError(f"--port {self.port} is too high: ports end at 65535")
        if self.shards > MAX_SHARDS:
            raise RouterError(f"--shards can be at most {MAX_SHARDS}")
        if self.shards > 1 and self.api_key and not self.admin_key:
            raise RouterError("--shards with --api-key needs --admin-key too: shards use it to reach each other")
        if "" in (self.api_key, self.admin_key):
            raise RouterError("--api-key and --admin-key must not be empty")
        if self.trusted_networks and not self.admin_key:
            raise RouterError("--trusted-networks needs --admin-key, without which every address is trusted")
        for network in self.trusted_networks:
            try:
                ip_network(network, strict=False)
            except ValueError as error:
                raise RouterError(f"--trusted-networks: {error}") from None

    def _tidy(self) -> None:
        """Take settings as people type them."""
        for name in LISTS:
            items = tuple(item for given in getattr(self, name) for item in given.replace(",", " ").split())
            object.__setattr__(self, name, items)
        for name in ("hf_checkpoint", "data_dir", "chat_template"):
            if getattr(self, name):
                object.__setattr__(self, name, os.path.expanduser(getattr(self, name)))
        for name in ("api_key", "admin_key", "worker_api_key", "worker_admin_key"):
            if getattr(self, name):
                object.__setattr__(self, name, clean_key(getattr(self, name), flag(name)))

    @classmethod
    def from_args(cls, args: Any) -> "Config":
        """Read a trainer's namespace. Only prefixed names count, since a trainer has its own `port` or `data_dir`."""
        if isinstance(args, cls):
            return args
        found = {}
        for field in fields(cls):
            value = _setting(args, field.name)
            if isinstance(value, os.PathLike):
                value = os.fspath(value)
            if value is not None:
                found[field.name] = value
        for name in LISTS:
            if isinstance(found.get(name), str):
                found[name] = [found[name]]
        try:
            return msgspec.convert(found, cls, strict=False)
        except msgspec.ValidationError as error:
            raise RouterError(f"bad router setting: {error}") from None


def _setting(args: Any, name: str) -> Any:
    """A setting by our own name, else by the trainers', else from the environment, where an empty variable is unset."""
    for attribute in (f"slime_router_{name}", TRAINER_NAMES.get(name, "")):
        if getattr(args, attribute, None) is not None:
            return getattr(args, attribute)
    return os.environ.get(f"SLIME_ROUTER_{name.upper()}", "").strip() or None
