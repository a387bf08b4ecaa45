"""What the store holds, as MessagePack. A field may be added, with a default, but its stored name never changes."""

import zlib
from typing import NamedTuple

import msgspec
from msgspec import Struct, field

from radix.cached import CachedRollout
from radix.spelling import Vocabulary
from radix.turn import PromptText, Reward, Rollout, Turn


class TurnRecord(Struct, tag="turn", gc=False):
    turn: Turn
    prompt_text: PromptText | None = field(default=None, name="wording")


class RewardRecord(Struct, tag="reward", gc=False):
    turn: int
    reward: Reward


Record = TurnRecord | RewardRecord
decode_record = msgspec.msgpack.Decoder(Record).decode


class EncodedRecord(NamedTuple):
    """A record, with the state of its rollout."""

    id: int
    rollout: int
    session: str | None
    finished: int | None
    crc: int
    data: bytes


def encode_record(rollout: CachedRollout, stamp: int, record: Record) -> EncodedRecord:
    finished = rollout.finished if isinstance(record, RewardRecord) else None
    data = msgspec.msgpack.encode(record)
    # The checksum is taken here: in the store's thread, each one would give up the GIL and wait to get it back.
    return EncodedRecord(stamp, rollout.id, rollout.session or None, finished, zlib.crc32(data), data)


class StoredRollout(NamedTuple):
    rollout: Rollout
    prompt_texts: dict[int, PromptText | None]


class SavedModel(Struct):
    """Makes a store readable without its model, and ties it to that model's vocabulary."""

    name: str
    pieces: tuple[bytes, ...]
    specials: frozenset[int]
    bos: int | None
    dummy_space: bool

    @classmethod
    def of(cls, name: str, vocabulary: Vocabulary) -> "SavedModel":
        return cls(name, vocabulary.pieces, vocabulary.specials, vocabulary.bos, vocabulary.dummy_space)

    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.pieces, self.specials, self.bos, self.dummy_space)
