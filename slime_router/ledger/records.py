"""What the store holds, as MessagePack. A field may be added, with a default, but its stored name never changes."""

import hashlib
import zlib
from functools import lru_cache
from typing import NamedTuple

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from radix.cache import is_shared_prompt
from radix.cached import CachedRollout
from radix.spelling import Vocabulary
from radix.turn import PromptText, Reward, Rollout, Setup, Turn
from slime_router.ledger.finishes import Finish


class TurnRecord(Struct, tag="turn", gc=False, omit_defaults=True):
    turn: Turn
    prompt_text: PromptText | None = field(default=None, name="wording")
    setup: Setup | None = None  # With the first turn of a rollout that took it over from the one that it replaces.


class RewardRecord(Struct, tag="reward", gc=False):
    turn: int
    reward: Reward


class SetupRecord(Struct, tag="setup", gc=False):
    setup: Setup


class FlagRecord(Struct, tag="flag", gc=False):
    """What became known of a turn after it was stored."""

    turn: int
    flag: str


Record = TurnRecord | RewardRecord | SetupRecord | FlagRecord
_decode_record = msgspec.msgpack.Decoder(Record).decode
_decode_prompt = msgspec.msgpack.Decoder(tuple[bytes, PromptText | None]).decode


class EncodedPrompt(NamedTuple):
    """A long first prompt. It is stored once, for all the records that have it."""

    digest: bytes
    data: bytes


class EncodedRecord(NamedTuple):
    """A record, with the state of its rollout."""

    id: int
    rollout: int
    session: str | None
    finished: int | None
    crc: int
    data: bytes
    prompt: EncodedPrompt | None = None
    finish: Finish | None = None  # To be logged with it.
    is_turn: bool = False


def digest_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


@lru_cache(maxsize=4)
def _encode_prompt(context: bytes, prompt_text: PromptText | None) -> EncodedPrompt:
    data = msgspec.msgpack.encode((context, prompt_text))
    return EncodedPrompt(digest_of(data), data)


def encode_record(rollout: CachedRollout, stamp: int, record: Record, finish: Finish | None = None) -> EncodedRecord:
    finished = rollout.finished if isinstance(record, RewardRecord) else None
    prompt = None
    if isinstance(record, TurnRecord):
        turn, prompt_text = record.turn.unlinked(), record.prompt_text
        if is_shared_prompt(turn):
            prompt = _encode_prompt(turn.own_context, prompt_text)
            turn, prompt_text = replace(turn, own_context=b""), None
        record = TurnRecord(turn, prompt_text, record.setup)
    data = msgspec.msgpack.encode(record)
    # The checksum is taken here: in the store's thread, each one would give up the GIL and wait to get it back.
    checksum, is_turn = zlib.crc32(data), isinstance(record, TurnRecord)
    return EncodedRecord(stamp, rollout.id, rollout.session or None, finished, checksum, data, prompt, finish, is_turn)


def decode_record(encoded: EncodedRecord) -> Record:
    record: Record = _decode_record(encoded.data)
    if encoded.prompt and isinstance(record, TurnRecord):
        context, record.prompt_text = _decode_prompt(encoded.prompt.data)
        record.turn = replace(record.turn, own_context=context)
    return record


class StoredRollout(NamedTuple):
    rollout: Rollout
    prompt_texts: dict[int, PromptText | None]
    delivered: bool

    def apply(self, record: Record) -> None:
        """Raises `KeyError` if the record refers to a turn that is missing."""
        rollout = self.rollout
        match record:
            case TurnRecord(turn, prompt_text, setup):
                if turn.parent and turn.parent not in rollout.turns:
                    raise KeyError(turn.parent)
                rollout.turns[turn.id] = turn.linked(rollout.turns)
                rollout.setup = setup or rollout.setup
                self.prompt_texts[turn.id] = prompt_text
            case RewardRecord(turn_id, reward):
                rollout.rewards.pop(turn_id, None)  # So that the latest comes last.
                rollout.rewards[turn_id] = reward
            case SetupRecord(setup):
                rollout.setup = setup
            case FlagRecord(turn_id, flag):
                rollout.turns[turn_id] = rollout.turns[turn_id].flagged(flag)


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
