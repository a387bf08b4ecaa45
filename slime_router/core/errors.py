"""Errors whose message is meant for the user."""

import os
import re

import msgspec

TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    405: "invalid_request_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    502: "worker_error",
    503: "unavailable_error",
    504: "timeout_error",
    507: "storage_error",
}

# How the engines say that a prompt does not fit.
TOO_LONG = re.compile("too long|longer than|context length|context window|maximum (model|allowed) length|max_seq_len")


class RouterError(Exception):
    """Over HTTP, a reply with this `status`; on the command line, one line."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status

    @property
    def type(self) -> str:
        return TYPES.get(self.status, "api_error")


class BadParameter(RouterError):
    def __init__(self, param: str, why: str) -> None:
        super().__init__(f"{param:.100} {why}")
        self.param = param


class PromptTooLong(RouterError):
    """The message has the words that harnesses recognise, so that they compact their history."""

    def __init__(self, tokens: int, most: int) -> None:
        super().__init__(f"prompt is too long: {tokens} tokens > {most} maximum")


class StaleKey(RouterError):
    def __init__(self) -> None:
        super().__init__(
            "this session key opens nothing: its episode has ended, or its session was opened again or deleted", 401
        )


class Exhausted(RouterError):
    def __init__(self, cause: OSError) -> None:
        super().__init__(f"the router cannot open a connection just now: {os.strerror(cause.errno or 0)}", 503)


class Unsupported(BadParameter):
    """One engine cannot honour this field. Another may."""


class WorkerError(RouterError):
    """A worker's own error, which `/generate` returns as it came."""

    def __init__(self, status: int, body: bytes, content_type: str = "application/json", message: str = "") -> None:
        super().__init__(message or message_in(body), status)
        self.body = body
        self.content_type = content_type


class Paused(WorkerError):
    """The worker refuses requests until its pause is over."""


class RawLogprobs(RouterError):
    def __init__(self, whose: str, status: int = 400) -> None:
        super().__init__(
            f"{whose} logprobs are raw: they leave out the temperature and penalties of the sampling, so importance "
            "ratios would be wrong. Start vLLM with --logprobs-mode processed_logprobs, start SGLang without "
            "SGLANG_RETURN_ORIGINAL_LOGPROB, or sample at temperature 1. If the trainer computes its own logprobs at "
            "temperature 1, start the router with --accept-raw-logprobs",
            status,
        )


class ErrorInStream(WorkerError):
    """An error that a worker sent under HTTP 200: as an event, or as an abort with a status of its own."""


class Unreachable(Exception):
    """A worker or a shard gave no whole, well-formed answer."""


class Refused(Unreachable):
    """Nothing listens at that address, so the request was not seen."""


class NotAWorker(Unreachable):
    """A server answers, but not as a worker that we may use."""


class Unfit(NotAWorker):
    """A worker was launched in a way that would give wrong rows. The message names what to change."""


class OtherModel(Unfit):
    """A worker serves another model than the one whose fleet it would join."""


class PrefillFailed(Exception):
    """The prefill worker of a pair failed, and not the decode worker."""

    def __init__(self, cause: Unreachable | WorkerError) -> None:
        super().__init__(str(cause))
        self.cause = cause


def is_overflow(error: RouterError) -> bool:
    if isinstance(error, WorkerError):
        return error.status == 400 and TOO_LONG.search(str(error)) is not None
    return isinstance(error, PromptTooLong)


def message_in(body: bytes) -> str:
    """The message of an error reply: `{"error": {"message"}}`, `{"error": "..."}`, `{"message"}`, or plain text."""
    try:
        content = msgspec.json.decode(body)
        error = content.get("error") or content
        if isinstance(error, str):
            return error
        return str(error["message"])
    except (ValueError, RecursionError, AttributeError, KeyError, TypeError):
        return body[:500].decode(errors="replace")


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
