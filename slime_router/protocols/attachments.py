"""What a chat's messages hold beside text. A model gets the text of a file that has one, and else a note."""

import base64
import mimetypes
from contextlib import suppress
from typing import NamedTuple

from slime_router.models.messages import NO_ATTACHMENT

TEXT_TYPES = ("text/", "application/json", "application/xml", "application/x-yaml", "application/yaml")


class ImagePart(NamedTuple):
    url: str


def image(url: str | None) -> str | ImagePart:
    """Without a URL, it is a file that only a provider has."""
    return ImagePart(url) if url else NO_ATTACHMENT


def attached_file(data: str | None, name: str | None) -> str | ImagePart:
    """`data` is a data: URL, or base64."""
    head, _, encoded = (data or "").rpartition(",")
    kind = head.removeprefix("data:").partition(";")[0] or mimetypes.guess_type(name or "")[0] or "text/plain"
    if encoded and kind.startswith("image/"):
        return ImagePart(f"data:{kind};base64,{encoded}")
    if encoded and kind.startswith(TEXT_TYPES):
        with suppress(ValueError):
            return titled(name, base64.b64decode(encoded).decode("utf-8-sig"))
    return titled(name, NO_ATTACHMENT)


def titled(title: str | None, text: str) -> str:
    return f"{title}\n{text}" if title else text
