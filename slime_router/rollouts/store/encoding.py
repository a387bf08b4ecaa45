"""Records as the store holds them."""

import hashlib
import zlib
from functools import lru_cache
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from radix.forest import is_shared_prompt
from radix.spelling import Vocabulary
from radix.turn import PromptText
from slime_router.rollouts.model import Rollout, State
from slime_router.rollouts.records import Record, TurnRecord
from slime_router.rollouts.store.log import Entry

_decode_record = msgspec.msgpack.Decoder(Record).decode
_decode_prompt = msgspec.msgpack.Decoder(tuple[bytes, PromptText | None]).decode


class EncodedPrompt(NamedTuple):
    """A long first prompt. It is stored once, for all the records that have it."""

    digest: bytes
    data: bytes


class Columns(NamedTuple):
    """What a rollout's row says of it, so that a query need not read its records."""

    state: State
    finished: int | None
    opened: bool
    group_id: str | int | None
    deadline: float | None  # None while it is suspended.
    suspended: bool
    teacher: str | None

    @classmethod
    def of(cls, rollout: Rollout) -> "Columns":
        deadline = None if rollout.is_suspended else rollout.deadline
        finished, group_id = rollout.finished or None, rollout.labels.group_id
        return cls(
            rollout.state, finished, rollout.was_opened, group_id, deadline, rollout.is_suspended, rollout.setup.teacher
        )


class EncodedRecord(NamedTuple):
    id: int
    rollout: int
    session: str | None
    crc: int
    data: bytes
    prompt: EncodedPrompt | None = None
    is_turn: bool = False
    columns: Columns | None = None  # If the record changes them.
    entry: Entry | None = None  # To be logged with it.
    images: dict[str, str] | None = None  # Those that its turn is the first of the rollout to see, by digest.


def digest_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


@lru_cache(maxsize=4)
def _encode_prompt(context: bytes, prompt_text: PromptText | None) -> EncodedPrompt:
    data = msgspec.msgpack.encode((context, prompt_text))
    return EncodedPrompt(digest_of(data), data)


def encode_record(rollout: Rollout, record: Record, stamp: int) -> EncodedRecord:
    prompt = None
    if isinstance(record, TurnRecord):
        turn, prompt_text = record.turn.unlinked(), record.prompt_text
        if is_shared_prompt(turn):
            prompt = _encode_prompt(turn.own_context, prompt_text)
            turn, prompt_text = replace(turn, own_context=b""), None
        record = TurnRecord(turn, prompt_text)
    data = msgspec.msgpack.encode(record)
    # The checksum is taken here: in the store's thread, each one would give up the GIL and wait to get it back.
    checksum, is_turn = zlib.crc32(data), isinstance(record, TurnRecord)
    return EncodedRecord(stamp, rollout.id, rollout.session or None, checksum, data, prompt, is_turn)


def decode_record(encoded: EncodedRecord) -> Record:
    record: Record = _decode_record(encoded.data)
    if encoded.prompt and isinstance(record, TurnRecord):
        context, record.prompt_text = _decode_prompt(encoded.prompt.data)
        record.turn = replace(record.turn, own_context=context)
    return record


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
