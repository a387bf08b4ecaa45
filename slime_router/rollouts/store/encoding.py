"""Records as the store holds them."""

import hashlib
import zlib
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from radix.forest import is_shared_prompt
from radix.spelling import Vocabulary
from radix.turn import PromptText
from slime_router.rollouts.model import Rollout
from slime_router.rollouts.records import Record, ReplacementRecord, RewardRecord, SetupRecord, TurnRecord
from slime_router.rollouts.store.log import Entry
from slime_router.rollouts.store.migrations import with_earlier_columns

LONG_LABELS = 1024  # In bytes.

_decode_record = msgspec.msgpack.Decoder(Record).decode
_decode_prompt = msgspec.msgpack.Decoder(tuple[bytes, PromptText | None]).decode


class SharedPart(NamedTuple):
    """A long first prompt, or long metadata. It is stored once, for all the records that have it."""

    digest: bytes
    data: bytes


class RetentionClass(StrEnum):
    """Why the store still has a rollout, which decides when it may be dropped."""

    OPEN = "open"
    UNREAD = "unread"  # It has a reward, and stays until the feed says that every reader has passed it.
    EVALUATION = "evaluation"
    DELIVERED = "delivered"  # Its reward said so.
    FAILED = "failed"

    @classmethod
    def of(cls, rollout: Rollout) -> "RetentionClass":
        if not rollout.finished:
            return cls.OPEN
        if rollout.failed:
            return cls.FAILED
        if rollout.delivered and not rollout.awaits_teacher:
            return cls.DELIVERED
        return cls.UNREAD if rollout.labels.train else cls.EVALUATION


class Columns(NamedTuple):
    """What a rollout's row says of it, so that a query need not read its records."""

    stage: RetentionClass
    finished: int | None
    opened: bool
    owner: bytes | None
    group_id: str | int | None
    deadline: float | None  # None while it is suspended.
    suspended: bool
    teacher: str | None  # For as long as that may have turns to score.

    @classmethod
    def of(cls, rollout: Rollout) -> "Columns":
        return cls(
            stage=RetentionClass.of(rollout),
            finished=rollout.finished or None,
            opened=rollout.was_opened,
            owner=rollout.setup.owner or None,
            group_id=rollout.labels.group_id,
            deadline=None if rollout.is_suspended else rollout.deadline,
            suspended=rollout.is_suspended,
            teacher=rollout.setup.teacher if rollout.awaits_teacher or not rollout.finished else None,
        )


class EncodedRecord(NamedTuple):
    id: int
    rollout: int
    session: str | None
    crc: int
    data: bytes
    shared: SharedPart | None = None
    is_turn: bool = False
    is_replacement: bool = False
    columns: Columns | None = None  # If the record changes them.
    entry: Entry | None = None  # To be logged with it.
    images: dict[str, str] | None = None  # Those that its turn is the first of the rollout to see, by digest.


def digest_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


@lru_cache(maxsize=4)
def _shared(*values: object) -> SharedPart:
    data = msgspec.msgpack.encode(values)
    return SharedPart(digest_of(data), data)


def _taken_apart(record: Record) -> tuple[Record, SharedPart | None]:
    match record:
        case TurnRecord(turn, prompt_text) if is_shared_prompt(turn):
            return TurnRecord(replace(turn.unlinked(), own_context=b""), None), _shared(turn.own_context, prompt_text)
        case TurnRecord(turn, prompt_text):
            return TurnRecord(turn.unlinked(), prompt_text), None
        case SetupRecord(setup) if len(setup.metadata) + len(setup.template_arguments) >= LONG_LABELS:
            rest = replace(setup, metadata=b"", template_arguments=b"")
            return replace(record, setup=rest), _shared(setup.metadata, setup.template_arguments)
        case RewardRecord(_, reward) if len(reward.metadata) >= LONG_LABELS:
            return replace(record, reward=replace(reward, metadata=b"")), _shared(reward.metadata)
    return record, None


def encode_record(rollout: Rollout, record: Record, stamp: int) -> EncodedRecord:
    record, shared = _taken_apart(record)
    data = msgspec.msgpack.encode(record)
    # The checksum is taken here: in the store's thread, each one would give up the GIL and wait to get it back.
    checksum = zlib.crc32(data)
    is_turn, is_replacement = isinstance(record, TurnRecord), isinstance(record, ReplacementRecord)
    return EncodedRecord(stamp, rollout.id, rollout.session or None, checksum, data, shared, is_turn, is_replacement)


def decode_record(encoded: EncodedRecord) -> Record:
    record: Record = _decode_record(encoded.data)
    if isinstance(record, TurnRecord) and record.turn.columns is None:
        record.turn = with_earlier_columns(record.turn, encoded.data)
    if encoded.shared is None:
        return record
    match record:
        case TurnRecord():
            context, record.prompt_text = _decode_prompt(encoded.shared.data)
            record.turn = replace(record.turn, own_context=context)
        case SetupRecord():
            metadata, arguments = msgspec.msgpack.decode(encoded.shared.data)
            return replace(record, setup=replace(record.setup, metadata=metadata, template_arguments=arguments))
        case RewardRecord():
            [metadata] = msgspec.msgpack.decode(encoded.shared.data)
            return replace(record, reward=replace(record.reward, metadata=metadata))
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
