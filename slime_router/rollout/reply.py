"""The parts of a worker's reply that the router reads."""

import json
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Struct

from slime_router.errors import WorkerError
from slime_router.fleet.upstream import Unreachable

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class Logprob(Struct, array_like=True, gc=False):
    value: float | None
    token: Count | None
    text: Any = None  # Unused, but skipping it is slower.


class Finish(Struct, gc=False):
    type: str
    matched: Any = None
    status_code: int | None = None
    message: str | None = None


class VersionSpan(Struct, gc=False):
    version: str | int
    start: Count
    end: Count
    through: str = ""


class Progress(Struct):
    finish_reason: Finish | None = None
    weight_version: str | int | None = None


class Meta(Progress):
    prompt_tokens: Count | None = None
    cached_tokens: Count | None = None
    completion_tokens: Count = 0
    spec_verify_ct: Count | None = None
    weight_versions: list[VersionSpan] | None = None
    output_token_logprobs: list[Logprob | None] | None = None
    output_top_logprobs: list[list[Logprob] | None] | None = None
    routed_experts: bytes | None = None
    top_p_token_ids: Any = None
    top_p_token_offsets: Any = None


class Event(Struct):
    """Just enough of a streamed event to know whether it is the last."""

    meta_info: Progress | None = None
    error: Any = None


class Reply(Struct):
    meta_info: Meta
    text: str = ""
    output_ids: list[Count] | None = None
    prompt_token_ids: list[Count] | None = None

    @property
    def ids(self) -> list[int]:
        if self.output_ids is None:  # Older workers name the tokens only beside their logprobs.
            entries = self.meta_info.output_token_logprobs or ()
            self.output_ids = [entry.token for entry in entries if entry and entry.token is not None]
        return self.output_ids

    def forget_tokens(self) -> None:
        """Keep only their count. Their many small objects cost far more to free once other requests have run."""
        self.meta_info.completion_tokens = len(self.ids)
        self.output_ids = self.prompt_token_ids = []
        self.meta_info.output_token_logprobs = self.meta_info.output_top_logprobs = None

    @property
    def finish(self) -> Finish:
        assert self.meta_info.finish_reason is not None
        return self.meta_info.finish_reason


def decode(body: bytes, kind: type[T]) -> T:
    try:
        if not body.isascii():
            body.decode()  # msgspec does not check the fields that it skips, but the client will.
        try:
            return msgspec.json.decode(body, type=kind)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            # Python's own encoder writes NaN and Infinity, which JSON lacks.
            return msgspec.convert(json.loads(body, parse_constant=lambda _: None), kind)
    except (ValueError, RecursionError) as error:
        raise Unreachable(f"its reply is garbled: {error}") from None


def parse_reply(body: bytes) -> Reply:
    reply = decode(body, Reply)
    if reply.meta_info.finish_reason is None:
        raise Unreachable("its reply has no finish_reason")
    return reply


def worker_error(status: int, body: bytes, content_type: str = "application/json") -> WorkerError:
    """SGLang has three shapes of error, and streams have a fourth."""
    try:
        content = msgspec.json.decode(body)
        error = content.get("error") or content.get("meta_info", {}).get("finish_reason") or content
        message = error if isinstance(error, str) else error["message"]
    except (ValueError, RecursionError, AttributeError, KeyError, TypeError):
        message = body[:500].decode(errors="replace")
    return WorkerError(str(message), status, body, content_type)


def check_finish(finish: Finish | None, body: bytes) -> None:
    """Raise for an error dressed as an abort."""
    if finish and finish.type == "abort" and finish.status_code:
        raise DressedError(finish.message or "the worker refused the request", finish.status_code, body)


class DressedError(WorkerError):
    """An error that the worker sent under HTTP 200, as an event or as an abort."""
