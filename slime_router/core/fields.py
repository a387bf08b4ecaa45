"""Naming a value inside nested JSON, as `reward_model.ground_truth` does."""

from collections.abc import Mapping
from typing import Any


def value_at(content: Any, path: str) -> Any:
    """None if there is none. A key that has dots itself comes first."""
    if not isinstance(content, Mapping):
        return None
    if path in content or "." not in path:
        return content.get(path)
    outer, _, inner = path.partition(".")
    return value_at(content.get(outer), inner)
