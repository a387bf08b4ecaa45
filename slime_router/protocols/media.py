"""Images, videos and audio that a request gives by URL or by path.

What is behind a name can change between two turns, and a row must not join turns that saw different things. So the
router reads it, and the worker gets the bytes. That also leaves a worker nothing to fetch for an agent.
"""

import asyncio
import base64
import dataclasses
import hashlib
import mimetypes
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import msgspec
from msgspec import Raw, structs
from yarl import URL

from slime_router.core.config import MB, Config
from slime_router.core.errors import RouterError, Unreachable
from slime_router.core.request import MEDIA, ChatPrompt, GenerationRequest, new_rid
from slime_router.core.sampling import Json
from slime_router.generate.served_model import ServedModel
from slime_router.web.client import NETWORK_ERRORS, HttpClient
from slime_router.web.json_body import decode_json

FETCH_SECONDS = 30
LONGEST_PATH = 4096
WEB = ("http://", "https://")


def has_media(request: GenerationRequest) -> bool:
    if isinstance(request.prompt, ChatPrompt):
        return any("images" in message for message in request.prompt.messages)
    return not request.extras.keys().isdisjoint(MEDIA)


def _digests(fields: Json) -> list[str]:
    digests = []
    for name in filter(fields.__contains__, MEDIA):
        kind = "" if name == "image_data" else name.replace("_data", ":")
        digests += [kind + _digest(item) for item in _flat(fields[name])]
    return digests


def _flat(items: object) -> list[object]:
    return [one for item in items for one in _flat(item)] if isinstance(items, list) else [items]


def _digest(item: object) -> str:
    if isinstance(item, str):
        return hashlib.sha256(item.encode()).hexdigest()
    return hashlib.sha256(msgspec.json.encode(item, order="sorted")).hexdigest()


class MediaReader:
    """Reads one request's media, which together may be as large as a body."""

    def __init__(self, config: Config, http: HttpClient, *, is_agent: bool) -> None:
        self._config = config
        self._http = http
        self._is_agent = is_agent
        self._room = int(config.max_body_mb * MB)
        self._has_unseen = False

    async def inlined(self, request: GenerationRequest, served: ServedModel) -> GenerationRequest:
        if isinstance(request.prompt, ChatPrompt):
            if not served.model.sees_images:
                return request  # The model gets a note in each image's place.
            messages = [await self._message(message) for message in request.prompt.messages]
            return structs.replace(request, prompt=dataclasses.replace(request.prompt, messages=messages))
        given = {name: decode_json(request.extras[name], object, name) for name in MEDIA if name in request.extras}
        read = {name: await self._item(items) for name, items in given.items()}
        extras = request.extras | {name: Raw(msgspec.json.encode(items)) for name, items in read.items()}
        # What the router could not read may have changed, so it is like no earlier turn's.
        unique = new_rid() if self._has_unseen else ""
        return structs.replace(request, extras=extras, media=tuple(one + unique for one in _digests(read)))

    async def _message(self, message: Json) -> Json:
        if not message.get("images"):
            return message
        urls = [await self._item(url) for url in message["images"]]
        # A fragment is not sent to the host, and makes a URL that the router could not read like no earlier one.
        return message | {"images": [f"{url}#{new_rid()}" if url.startswith(WEB) else url for url in urls]}

    async def _item(self, item: Any) -> Any:
        if isinstance(item, list):
            return [await self._item(one) for one in item]
        if isinstance(item, dict) and isinstance(item.get("url"), str):
            return item | {"url": await self._item(item["url"])}
        if isinstance(item, str) and item.startswith("data:"):
            return item
        if self._is_agent:
            self._check_host(item)
        if not isinstance(item, str) or not _is_reference(item):
            return item
        try:
            content = await (self._fetch(item) if item.startswith(WEB) else asyncio.to_thread(self._read_file, item))
        except (*NETWORK_ERRORS, Unreachable, ValueError) as error:
            if self._is_agent:
                raise RouterError(f"cannot fetch {item!r:.200}: {error or type(error).__name__}") from None
            self._has_unseen = True  # The worker may be able to.
            return item
        self._room -= len(content)
        if self._room < 0:
            raise RouterError(f"the media are larger than {self._config.max_body_mb:g} MB (--max-body-mb)", 413)
        kind = mimetypes.guess_type(urlsplit(item).path)[0] or "application/octet-stream"
        return f"data:{kind};base64,{base64.b64encode(content).decode()}"

    def _check_host(self, item: object) -> None:
        allowed = {host.lower() for host in self._config.image_hosts}
        try:
            url = URL(item) if isinstance(item, str) and item.startswith(WEB) else URL()
            is_allowed = bool({url.host, f"{url.host}:{url.port}"} & allowed)
        except ValueError:
            is_allowed = False
        if not is_allowed:
            raise RouterError(
                "an agent may give media only as data: URLs, or from a host that --image-hosts names", 403
            )

    async def _fetch(self, url: str) -> bytes:
        """A redirect could lead an agent to any host."""
        content = bytearray()
        async with (
            asyncio.timeout(FETCH_SECONDS),
            self._http.session.get(url, allow_redirects=not self._is_agent) as reply,
        ):
            if reply.status != 200:
                raise Unreachable(f"it answered {reply.status}")
            async for piece in reply.content.iter_any():
                content += piece
                if len(content) > self._room:
                    break
        return bytes(content)

    def _read_file(self, name: str) -> bytes:
        path = Path(url2pathname(urlsplit(name).path) if name.startswith("file://") else name)
        if not path.is_file():
            raise FileNotFoundError(name)
        with path.open("rb") as file:
            return file.read(self._room + 1)


def _is_reference(item: str) -> bool:
    """Anything else is base64, which has no dots, and for a whole JPEG is longer than a path."""
    return item.startswith(WEB) or (len(item) < LONGEST_PATH and (item.startswith("/") or "." in item))
