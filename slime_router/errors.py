"""Errors whose message is meant for the user."""

TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    405: "invalid_request_error",
    413: "request_too_large",
    429: "rate_limit_error",
    502: "worker_error",
    503: "unavailable_error",
    504: "timeout_error",
    507: "storage_error",
}


class RouterError(Exception):
    """Over HTTP, a reply with this `status`; on the command line, one line."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status

    @property
    def type(self) -> str:
        return TYPES.get(self.status, "api_error")


class WorkerError(RouterError):
    """A worker's own error, which `/generate` returns as it came."""

    def __init__(self, message: str, status: int, body: bytes, content_type: str = "application/json") -> None:
        super().__init__(message, status)
        self.body, self.content_type = body, content_type
