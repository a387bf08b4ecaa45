"""Telling whether a worker serves a given model. Engines name a model by its path, which changes with its weights."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

SHAPE = ("model_type", "hidden_size", "num_hidden_layers", "vocab_size")
IN_HUB_CACHE = re.compile(r"models--.*--([^/]+)/snapshots/")


class Identity(NamedTuple):
    names: frozenset[str]  # Without their folders or owners.
    shape: Mapping[str, Any]  # As far as it is known.

    @classmethod
    def of(cls, names: Iterable[str]) -> "Identity":
        """This reads the config.json of the first name that is a folder here."""
        names = list(names)
        return cls(frozenset(map(short_name, names)), next(filter(None, map(_shape_at, names)), {}))

    def has_shape_of(self, other: "Identity") -> bool:
        return all(self.shape[key] == other.shape[key] for key in self.shape.keys() & other.shape.keys())


def shape_of(config: Mapping[str, Any]) -> dict[str, Any]:
    config = {**(config.get("text_config") or {}), **config}
    return {key: config[key] for key in SHAPE if config.get(key) is not None}


def short_name(name: str) -> str:
    cached = IN_HUB_CACHE.search(name)
    return (cached[1] if cached else Path(name).name).lower()


def _shape_at(name: str) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return shape_of(json.loads((Path(name) / "config.json").read_bytes()))
    return {}


def is_same_model(worker: Identity, model: Identity, *, was_admitted: bool, is_first: bool) -> bool:
    """Two models of one shape differ only by name.

    A worker that served the model before may have any name. So may the first.
    """
    if not worker.has_shape_of(model):
        return False
    return bool(worker.names & model.names) or not worker.names or was_admitted or is_first
