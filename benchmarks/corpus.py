"""Natural text, spelled once in every form, so that the load and the worker only ever slice it."""

import json
import random
import struct
from collections.abc import Iterable
from itertools import accumulate
from pydoc_data.topics import topics

from radix.turn import unpack_ids
from slime_router.text.model import load_model


class Column:
    def __init__(self, pieces: Iterable[str]) -> None:
        encoded = [piece.encode() for piece in pieces]
        self._bytes, self._offsets = b"".join(encoded), [0, *accumulate(map(len, encoded))]

    def of(self, start: int, length: int) -> bytes:
        return self._bytes[self._offsets[start] : self._offsets[start + length]]


class Corpus:
    """Python's own reference manual: prose with code in it. Entries of a list end in a comma."""

    def __init__(self, model: str) -> None:
        self.model = load_model(model)
        encoder, chance = self.model.encoder, random.Random(0)
        ids = unpack_ids(encoder.encode("\n".join(topics.values()).encode("ascii", "ignore").decode()))
        logprobs = struct.unpack(f"{len(ids)}f", struct.pack(f"{len(ids)}f", *(-chance.expovariate(1) for _ in ids)))
        self.size = len(ids)
        self.tokens, self.values = ids, logprobs
        self.text = Column(json.dumps(encoder.vocabulary.decode([token]))[1:-1] for token in ids)
        self.ids = Column(f"{token}," for token in ids)
        self.spaced_ids = Column(f"{token}, " for token in ids)  # As `json.dumps` writes them.
        self.logprobs = Column(f"[{logprob},{token},null]," for logprob, token in zip(logprobs, ids, strict=True))
        end = self.model.special_tokens["eos_token"]
        self.end_text, self.end_id = json.dumps(end)[1:-1].encode(), unpack_ids(encoder.encode(end))[-1]

    def place(self, chance: random.Random, length: int) -> int:
        return chance.randrange(self.size - length)
