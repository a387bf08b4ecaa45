"""The outermost middleware: one spelling for every path, and the keys."""

import base64
import binascii
import hmac
import re
from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import Protocol
from urllib.parse import quote, unquote

from starlette.types import ASGIApp, Receive, Scope, Send

from slime_router.core.config import Config
from slime_router.core.errors import RouterError, StaleKey
from slime_router.protocols import PROTOCOLS, error_body
from slime_router.rollouts.keys import Authority, SessionKey, owner_digest, read_key
from slime_router.shards.peers import FORWARDED
from slime_router.web.exchange import (
    KEY_DIGEST,
    OFFERED_KEYS,
    ONLY_AN_OWNER,
    RESTRICTED,
    SENT_PATH,
    URL_SESSION,
    Disconnected,
    Exchange,
)

# All that `--api-key` allows. Anything else needs the admin key, so an unforeseen path is closed, not open.
GENERATION = {(method, kind.path) for kind in PROTOCOLS for method in kind.methods} | {("GET", "/v1/models")}
PLAIN_PATHS = {path for _, path in GENERATION}
OPEN = {("GET", "/health"), ("HEAD", "/health")}
# What an owner's key allows, for its own episodes.
FOR_OWNERS = re.compile(r"POST /(rewards|suspend|groups/.+/close)|(PUT|DELETE) /sessions/.+", re.DOTALL)
# Pages for a browser, which can be asked for a key only as a password.
BROWSER_PAGES = ("/ui/", "/docs/", "/openapi.json/")


def split_path(raw: str) -> tuple[str, str]:
    """The session in a raw path, if any, and the rest: decoded, without empty or dot segments."""
    if raw in PLAIN_PATHS:
        return "", raw
    parts = [unquote(part) for part in raw.split("/") if part]
    session = ""
    if len(parts) > 2 and parts[0] == "sessions":
        session, parts = parts[1], parts[2:]
    if len(parts) == 3 and (parts[0], parts[2]) == ("groups", "close"):
        return session, "/" + "/".join(parts)
    if len(parts) == 2 and parts[0] in ("sessions", "workers", "groups", "readers"):
        return session, "/" + "/".join(parts)  # A name, which may hold slashes.
    segments: list[str] = []
    for segment in "/".join(parts).split("/"):
        if segment == "..":
            del segments[-1:]
        elif segment not in ("", "."):
            segments.append(segment)
    if segments[:1] == ["workers"] and len(segments) > 2 and segments[1].endswith(":"):
        segments[1] += "/"  # A URL that was not percent-encoded.
    return session, "/" + "/".join(segments)


class GuardedRouter(Protocol):
    """What `AccessControl` needs of the router behind it."""

    async def _start(self) -> None: ...
    async def _is_current(self, key: SessionKey) -> bool: ...
    async def _knows_owner(self, digest: bytes) -> bool: ...


class AccessControl:
    def __init__(self, app: ASGIApp, config: Config, router: GuardedRouter) -> None:
        self.app = app
        self._config = config
        self._router = router
        self._trusted = [ip_network(network, strict=False) for network in config.trusted_networks]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
        elif exchange := await self.let_in(scope, receive, send):
            with suppress(Disconnected):
                await self.app(exchange.scope, receive, send)

    async def let_in(self, scope: Scope, receive: Receive, send: Send) -> Exchange | None:
        """None if the request has been refused."""
        if URL_SESSION in scope:
            return Exchange(scope, receive, send, self._config)
        raw_path = scope.get("raw_path") or quote(scope["path"]).encode()
        sent = raw_path.decode("latin-1").partition("?")[0]
        session, path = split_path(sent)
        scope = {**scope, "path": path, URL_SESSION: session, SENT_PATH: sent}
        exchange = Exchange(scope, receive, send, self._config)
        if self._trusted and self._is_trusted(exchange):
            # As a header, so that it goes along to another shard.
            scope["headers"] = [*scope["headers"], (b"x-api-key", (self._config.admin_key or "").encode())]
            exchange = Exchange(scope, receive, send, self._config)
        try:
            await self._admit(exchange)
        except RouterError as error:
            await _refuse(exchange, error)
            return None
        return exchange

    def _is_trusted(self, exchange: Exchange) -> bool:
        """A request that another shard passes on has that shard's address, and not its client's."""
        if any(_offered_keys(exchange)) or FORWARDED in exchange.headers or not exchange.scope.get("client"):
            return False
        try:
            address = ip_address(exchange.scope["client"][0].removeprefix("::ffff:"))
        except ValueError:
            return False
        return any(address in network for network in self._trusted)

    async def _admit(self, exchange: Exchange) -> None:
        scope, offered = exchange.scope, _offered_keys(exchange)
        route = scope["method"], scope["path"]
        key = next(filter(None, map(read_key, offered)), None)
        if key is None or route in OPEN:
            error = self._refusal(exchange, offered)
            if error and not await self._is_an_owner(route, offered):
                raise error
            scope[OFFERED_KEYS], scope[ONLY_AN_OWNER] = offered, error is not None
            has_keys = self._config.api_key or self._config.admin_key
            scope[RESTRICTED] = bool(has_keys) and not _is_among(self._config.admin_key, offered)
            await self._router._start()  # For servers that run no lifespan.
            return
        if route not in GENERATION or scope[URL_SESSION] not in ("", key.session):
            raise RouterError("a session's key allows only generation, and only in that session", 403)
        await self._router._start()
        if not await self._router._is_current(key):
            raise StaleKey
        scope[URL_SESSION], scope[KEY_DIGEST] = key.session, key.digest

    async def _is_an_owner(self, route: tuple[str, str], offered: list[bytes]) -> bool:
        key = next(filter(None, offered), None)
        return bool(
            key and FOR_OWNERS.fullmatch(" ".join(route)) and await self._router._knows_owner(owner_digest(key))
        )

    def _refusal(self, exchange: Exchange, offered: list[bytes]) -> RouterError | None:
        route, config = (exchange.scope["method"], exchange.scope["path"]), self._config
        generates = route in GENERATION
        if route in OPEN or (generates and not config.api_key) or not (config.api_key or config.admin_key):
            return None
        if _is_among(config.admin_key, offered) or (generates and _is_among(config.api_key, offered)):
            return None
        if _is_among(config.api_key, offered):
            return RouterError("--api-key allows generation only; this route needs the router's --admin-key", 403)
        flag = "--api-key" if generates else "--admin-key"
        return RouterError(f"this route needs the router's {flag}, as `Authorization: Bearer` or `x-api-key`", 401)


def authority_of(exchange: Exchange, owner_key: str | None) -> Authority:
    """An owner's key comes in the body, or in place of an API key."""
    offered = exchange.scope[OFFERED_KEYS]
    keys = filter(None, [*offered, (owner_key or "").encode()])
    is_admin = _is_among(exchange.config.admin_key, offered)
    return Authority(tuple(map(owner_digest, keys)), is_admin, exchange.scope[ONLY_AN_OWNER])


def _is_among(key: str | None, offered: list[bytes]) -> bool:
    return key is not None and any(hmac.compare_digest(key.encode(), given) for given in offered)


def _is_browser_page(scope: Scope) -> bool:
    return bool(scope["method"] == "GET" and (scope["path"] + "/").startswith(BROWSER_PAGES))


def _offered_keys(exchange: Exchange) -> list[bytes]:
    scheme, _, credential = exchange.headers.get(b"authorization", b"").partition(b" ")
    offered = [exchange.headers.get(b"x-api-key", b"")]
    if scheme.lower() == b"bearer":
        offered.append(credential.strip())
    elif scheme.lower() == b"basic" and _is_browser_page(exchange.scope):
        # Only here: a browser repeats it unasked, so it must not open anything that has an effect.
        with suppress(binascii.Error):
            offered.append(base64.b64decode(credential).partition(b":")[2])
    return offered


async def _refuse(exchange: Exchange, error: RouterError) -> None:
    body = error_body(exchange.scope["path"], error)
    if _is_browser_page(exchange.scope):
        await exchange.reply(body, 401, headers=[(b"www-authenticate", b'Basic realm="slime-router"')])
    else:
        await exchange.reply(body, error.status)
