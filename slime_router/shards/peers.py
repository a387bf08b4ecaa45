"""Reaching the other shards. A single router is a cluster of one, and takes the same paths."""

import hmac
from collections.abc import Sequence
from typing import Any

import msgspec

from slime_router.core.errors import RouterError, Unreachable, message_in
from slime_router.core.sharding import shard_of
from slime_router.web.client import HttpClient, json_headers
from slime_router.web.exchange import SENT_PATH, Exchange
from slime_router.web.relay import forwarded_headers, relay

FINAL_SHARD = b"x-slime-router-shard"
FORWARDED = b"x-slime-router-forwarded"
PEER_SECONDS = 120
# For what is asked often, and can do without a shard that hangs.
QUICK_SECONDS = 2


class ShardDown(RouterError):
    def __init__(self, shard: int, cause: Exception) -> None:
        super().__init__(f"shard {shard} is not answering; try again once it has restarted: {cause}", 503)


class Shards:
    def __init__(self, index: int, urls: Sequence[str], admin_key: str | None, secret: str = "") -> None:
        self.index = index
        self.urls = urls  # Whoever started us changes them in place when a shard moves.
        self.count = max(len(urls), 1)
        self.http = HttpClient()
        self._secret = (secret or admin_key or "").encode()
        self.headers = json_headers(admin_key)
        self.in_process: dict[tuple[int, str], Any] = {}  # The `Sharded` objects, by shard and class name.

    @classmethod
    def in_one_process(cls, count: int) -> list["Shards"]:
        """Whoever reads a data folder stands in for all of its shards."""
        all_shards = [cls(index, [""] * count, None) for index in range(count)]
        for shards in all_shards:
            shards.in_process = all_shards[0].in_process
        return all_shards

    @property
    def name(self) -> str:
        return self.name_of(self.index)

    def name_of(self, shard: int) -> str:
        """Signed, so that a client can neither put a turn on the wrong shard, nor pass for another shard."""
        return hmac.new(self._secret, b"%d" % shard, "sha256").hexdigest()

    def owner(self, session: str | None) -> int:
        return shard_of(session, self.count)

    async def forward(self, shard: int, exchange: Exchange, body: bytes, *, is_final: bool) -> None:
        """Have another shard answer a client. Unless that `is_final`, it may pass the request on once more."""
        url = self.urls[shard] + exchange.scope[SENT_PATH]
        headers = forwarded_headers(exchange, with_keys=True) | {FORWARDED.decode(): "1"}
        if is_final:
            headers[FINAL_SHARD.decode()] = self.name_of(shard)
        try:
            await relay(exchange, self.http, url, headers, body)
        except Unreachable as error:
            raise ShardDown(shard, error) from None

    async def call(self, shard: int, operation: str, arguments: object, result_type: Any, timeout: float) -> Any:
        """Run one of `operations` in another shard's process."""
        headers = self.headers | {FINAL_SHARD.decode(): self.name_of(shard)}
        try:
            answer = await self.http.call("POST", f"{self.urls[shard]}/_shard/{operation}", headers, arguments, timeout)
            if answer.status != 200:
                raise RouterError(message_in(answer.body), answer.status)
            return msgspec.json.decode(answer.body, type=result_type)
        except (Unreachable, ValueError) as error:
            raise ShardDown(shard, error) from None
