"""Addresses, as people type them."""

import ipaddress
from urllib.parse import urlsplit

from slime_router.core.errors import RouterError

SCHEMES = ("http", "https", "grpc")


def base_url(url: str) -> str:
    """One spelling for the ways that people type a worker's or a router's address."""
    scheme, _, rest = url.strip().rpartition("://")
    address, slash, path = rest.partition("/")
    if address.count(":") > 1 and not address.startswith("["):
        host, _, port = address.rpartition(":")
        address = f"[{host}]:{port}"
    path = (slash + path).rstrip("/").removesuffix("/v1")  # As people give it to OpenAI's SDK.
    base = f"{scheme.lower() or 'http'}://{address.lower()}{path}"
    if not _is_valid(base):
        raise RouterError(f"{url!r} is not a worker URL; expected something like http://host:port")
    return base


def _is_valid(url: str) -> bool:
    if not url.isprintable() or " " in url or "," in url:
        return False
    try:
        parts = urlsplit(url)
        return parts.scheme in SCHEMES and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def bracketed(host: str) -> str:
    """An IPv6 address as it stands in a URL."""
    if ":" in host:
        return f"[{host.strip('[]')}]"
    return host


def url_of(host: str, port: int) -> str:
    return f"http://{bracketed(host)}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
