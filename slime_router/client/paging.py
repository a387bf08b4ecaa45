"""Going through pages, apart from how each is fetched."""

import math
import time

import httpx

from slime_router.client.calls import HttpCall, given, query_of
from slime_router.core.errors import RouterError
from slime_router.core.rows import GroupPage, RowPage
from slime_router.core.sampling import Json

RETRY_SECONDS = 0.1
LONGEST_WAIT_SECONDS = 20  # Of one request. Proxies drop connections that are silent for long.
MAX_GROUPS_A_PAGE = 1000


def next_cursor(page: RowPage) -> str | None:
    return page["next_cursor"] if page.get("more", True) else None


class Gathering:
    """The pages of `GET /groups` that one call has had so far."""

    def __init__(
        self, count: int, cursor: str | None, timeout: float | None, request_timeout: float | None, query: Json
    ) -> None:
        if count < 1:
            raise RouterError("count must be at least 1")
        self._count = count
        self._query = query_of(query)
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._longest_wait = min(LONGEST_WAIT_SECONDS, (request_timeout or math.inf) / 2)
        self.result: GroupPage = {"groups": [], "next_cursor": cursor, "more": True, "ended": False, "skipped": {}}

    @property
    def call(self) -> HttpCall:
        limit = min(self._count - len(self.result["groups"]), MAX_GROUPS_A_PAGE)
        wait = max(min(self._deadline - time.monotonic(), self._longest_wait), 0)
        if not self.result["next_cursor"]:
            wait = 0  # With a cursor, it will go on from here even if the router restarts.
        own = given(limit=limit, cursor=self.result["next_cursor"], wait=round(wait, 3))
        if self.result["groups"]:
            own["ahead"] = True  # The caller does not have those yet.
        return HttpCall("GET", "/groups", None, query=self._query | own)

    def add(self, page: GroupPage) -> bool:
        """Returns whether to ask for another."""
        result = self.result
        result["groups"] += page["groups"]
        result["next_cursor"], result["more"], result["ended"] = page["next_cursor"], page["more"], page["ended"]
        for cause, count in page["skipped"].items():
            result["skipped"][cause] = result["skipped"].get(cause, 0) + count
        if page["ended"]:
            return False
        return len(result["groups"]) < self._count and (page["more"] or time.monotonic() < self._deadline)

    def retries(self, error: RouterError | httpx.TransportError) -> bool:
        """A router that is restarting is waited for. Groups that have come are never lost to its error."""
        is_passing = not isinstance(error, RouterError) or error.status == 503
        if is_passing and time.monotonic() < self._deadline:
            return True
        if not self.result["groups"]:
            raise error
        return False
