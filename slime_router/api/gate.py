"""The outermost middleware: one spelling for every path, and the keys."""

import base64
import binascii
import hmac
from collections.abc import Awaitable, Callable
from contextlib import suppress
from urllib.parse import quote, unquote

from starlette.types import ASGIApp, Receive, Scope, Send

from slime_router.api.http import JSON, SENT_PATH, URL_SESSION, Disconnected, Exchange, error_body
from slime_router.config import Config
from slime_router.errors import RouterError

# All that `--api-key` allows. Anything else needs the admin key, so an unforeseen path is closed, not open.
GENERATION = {
    ("POST", "/generate"),
    ("PUT", "/generate"),
    ("POST", "/v1/chat/completions"),
    ("POST", "/v1/completions"),
    ("POST", "/v1/messages"),
    ("POST", "/v1/messages/count_tokens"),
    ("GET", "/v1/models"),
}
OPEN = {("GET", "/health"), ("HEAD", "/health")}


def split_path(raw: str) -> tuple[str, str]:
    """The session in a raw path, if any, and the rest: decoded, without empty or dot segments."""
    parts = [part for part in raw.split("/") if part]
    session = ""
    if len(parts) > 2 and parts[0] == "sessions":
        session, parts = unquote(parts[1]), parts[2:]
    decoded = [unquote(part) for part in parts]
    if len(decoded) == 2 and decoded[0] in ("sessions", "workers"):
        return session, "/" + "/".join(decoded)  # A name, which may hold slashes.
    segments: list[str] = []
    for segment in "/".join(decoded).split("/"):
        if segment == "..":
            del segments[-1:]
        elif segment not in ("", "."):
            segments.append(segment)
    if segments[:1] == ["workers"] and len(segments) > 2 and segments[1].endswith(":"):
        segments[1] += "/"  # A URL that was not percent-encoded.
    return session, "/" + "/".join(segments)


def _is_viewer(scope: Scope) -> bool:
    return bool(scope["method"] == "GET" and (scope["path"] + "/").startswith("/ui/"))


class Gate:
    def __init__(self, app: ASGIApp, config: Config, start: Callable[[], Awaitable[None]]) -> None:
        self.app, self.config, self._start = app, config, start

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or URL_SESSION in scope:
            await self.app(scope, receive, send)
            return
        raw = (scope.get("raw_path") or quote(scope["path"]).encode()).decode("latin-1").partition("?")[0]
        session, path = ("", raw) if raw == "/generate" else split_path(raw)
        scope = {**scope, "path": path, URL_SESSION: session, SENT_PATH: raw}
        if self.config.api_key or self.config.admin_key:
            exchange = Exchange(scope, receive, send, self.config)
            if error := self._refusal(exchange):
                # A browser can only be asked for a key in this way.
                ask = [(b"www-authenticate", b'Basic realm="slime-router"')] if _is_viewer(scope) else []
                await exchange.reply(error_body(path, error), 401 if ask else error.status, JSON, *ask)
                return
        await self._start()  # For servers that run no lifespan.
        with suppress(Disconnected):
            await self.app(scope, receive, send)

    def _refusal(self, exchange: Exchange) -> RouterError | None:
        route, config = (exchange.scope["method"], exchange.scope["path"]), self.config
        generates = route in GENERATION
        if route in OPEN or (generates and not config.api_key):
            return None
        scheme, _, credential = exchange.headers.get(b"authorization", b"").partition(b" ")
        offered = [exchange.headers.get(b"x-api-key", b"")]
        if scheme.lower() == b"bearer":
            offered.append(credential.strip())
        elif scheme.lower() == b"basic" and _is_viewer(exchange.scope):
            # Only here: a browser repeats it unasked, so it must not open anything that has an effect.
            with suppress(binascii.Error):
                offered.append(base64.b64decode(credential).partition(b":")[2])

        def has(key: str | None) -> bool:
            return key is not None and any(hmac.compare_digest(key.encode(), given) for given in offered)

        if has(config.admin_key) or (generates and has(config.api_key)):
            return None
        if has(config.api_key):
            return RouterError("--api-key allows generation only; this route needs the router's --admin-key", 403)
        flag = "--api-key" if generates else "--admin-key"
        return RouterError(f"this route needs the router's {flag}, as `Authorization: Bearer` or `x-api-key`", 401)
