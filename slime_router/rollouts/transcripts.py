"""A rollout's chats, put together from what each turn has added."""

from collections.abc import Callable

from radix.turn import Turn
from slime_router.core.request import IMAGE, Message
from slime_router.core.sampling import Json
from slime_router.core.transcript import ChatPart, Transcript, unpack_part
from slime_router.rollouts.model import Rollout
from slime_router.rollouts.training import side_calls

PartReader = Callable[[Turn], ChatPart | None]


def part_of(turn: Turn) -> ChatPart | None:
    """None for a turn that was no chat, or that a release before format 4 has recorded."""
    return unpack_part(turn.chat) if turn.chat else None


def transcript_of(rollout: Rollout, turn: Turn, read: PartReader = part_of) -> Transcript | None:
    """The messages that a turn answers, and its reply."""
    part, parts = read(turn), []
    while part is not None:
        parts.append(part)
        part = read(rollout.turns[part.after]) if part.after in rollout.turns else None
    if not parts:
        return None
    transcript = Transcript()
    for part in reversed(parts):
        earlier_calls = transcript.messages[-1].get("tool_calls", ()) if transcript.messages else ()
        for call, call_id in zip(earlier_calls, part.call_ids, strict=False):
            call["id"] = call_id
        transcript.messages += [*part.messages, part.reply]
        transcript.tools = transcript.tools if part.tools is None else part.tools
    return transcript


def last_transcript(rollout: Rollout) -> Transcript:
    """That of the main agent's last turn, leaving out calls to other models. It is empty if that was no chat."""
    aside = side_calls(rollout)
    own = [turn for turn in rollout.turns.values() if turn.id not in aside]
    last = max(own, key=lambda turn: (not turn.agent, turn.id), default=None)
    return for_readers((last and transcript_of(rollout, last)) or Transcript())


def for_readers(transcript: Transcript) -> Transcript:
    """In the form that transformers' chat templates take."""
    return Transcript(list(map(_with_image_parts, transcript.messages)), transcript.tools)


def _with_image_parts(message: Message) -> Message:
    if IMAGE not in message["content"]:
        return message
    parts: list[Json] = []
    for text in message["content"].split(IMAGE):
        parts += [{"type": "image"}, {"type": "text", "text": text}]
    return message | {"content": [part for part in parts[1:] if part.get("text") != ""]}
