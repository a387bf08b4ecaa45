"""Sessions that get no worker for a while, so that a trainer can take a step in the middle of their episodes."""

import asyncio

from slime_router.errors import RouterError


class Suspensions:
    def __init__(self, most: int) -> None:
        self._most = most
        self._ends: dict[str, asyncio.Future[None]] = {}

    def __contains__(self, session: str) -> bool:
        return session in self._ends

    def begin(self, session: str) -> None:
        if session in self._ends:
            return
        if len(self._ends) >= self._most:
            raise RouterError(f"{self._most} sessions are suspended already (--max-in-flight)", 429)
        self._ends[session] = asyncio.get_running_loop().create_future()

    def end_of(self, session: str) -> asyncio.Future[None]:
        return self._ends[session]

    def end(self, session: str) -> None:
        if session in self._ends:
            self._ends.pop(session).set_result(None)
