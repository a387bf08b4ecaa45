"""Writing an Anthropic message, whole or as events."""

import json
from typing import Any

import msgspec

from slime_router.core.sampling import Json
from slime_router.generate.output import Output
from slime_router.protocols.base import Writer, new_id
from slime_router.protocols.chat import LiveChoices, Usage, call_id
from slime_router.web.exchange import ServerEvent

# Clients expect a signature on every thinking block, and send it back. Nothing checks it.
SIGNATURE = "slime-router"


class MessageWriter(Writer):
    """In a stream, one content block is open at a time."""

    def __init__(self, model: str) -> None:
        self._head: Json = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._live = LiveChoices()
        self._block_index = -1
        self._open_type: str | None = None

    def reply(self, outputs: list[Output]) -> bytes:
        [output] = outputs
        parsed = output.parsed()
        blocks: list[Json] = []
        if parsed.reasoning:
            blocks.append({"type": "thinking", "thinking": parsed.reasoning, "signature": SIGNATURE})
        if parsed.content:
            blocks.append({"type": "text", "text": parsed.content})
        blocks += [_tool_use(call["name"], call["arguments"], output) for call in parsed.calls]
        return msgspec.json.encode(self._head | {"content": blocks, **_stop(output), "usage": _usage(output)})

    def events(self, index: int, output: Output) -> list[ServerEvent]:
        events = []
        if index not in self._live:
            usage = _usage(output) | {"output_tokens": 0}
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
            events.append(_event("message_start", message=self._head | empty))
        reasoning, content = self._live.news(index, output)
        if reasoning:
            block = {"type": "thinking", "thinking": "", "signature": ""}
            events += self._add(block, {"type": "thinking_delta", "thinking": reasoning})
        if content:
            events += self._add({"type": "text", "text": ""}, {"type": "text_delta", "text": content})
        if output.finish:
            for call in output.parsed().calls:
                delta = {"type": "input_json_delta", "partial_json": json.dumps(call["arguments"])}
                events += self._add(_tool_use(call["name"], {}, output), delta) + self._close()
            events += self._close()
            events += [_event("message_delta", delta=_stop(output), usage=_usage(output)), _event("message_stop")]
        return events

    def keep_alive(self) -> list[ServerEvent]:
        return [_event("ping")]

    def last_events(self, outputs: list[Output]) -> list[ServerEvent]:
        return []

    def _add(self, block: Json, delta: Json) -> list[ServerEvent]:
        """Add to the open block if it is of this type, and else open a new one."""
        events = []
        if block["type"] != self._open_type:
            events += self._close()
            self._block_index += 1
            self._open_type = block["type"]
            events.append(_event("content_block_start", index=self._block_index, content_block=block))
        return [*events, _event("content_block_delta", index=self._block_index, delta=delta)]

    def _close(self) -> list[ServerEvent]:
        events = []
        if self._open_type == "thinking":
            signature = {"type": "signature_delta", "signature": SIGNATURE}
            events.append(_event("content_block_delta", index=self._block_index, delta=signature))
        if self._open_type:
            events.append(_event("content_block_stop", index=self._block_index))
        self._open_type = None
        return events


def _event(kind: str, **content: Any) -> ServerEvent:
    return ServerEvent(msgspec.json.encode({"type": kind, **content}), kind)


def _tool_use(name: str, arguments: Json, output: Output) -> Json:
    return {"type": "tool_use", "id": call_id("toolu_", output), "name": name, "input": arguments}


def _stop(output: Output) -> Json:
    assert output.finish is not None
    reason, sequence = "end_turn", None
    if output.finish.type == "length":
        reason = "max_tokens"
    elif output.finish.type == "abort":
        reason = "pause_turn"
    elif output.parsed().calls:
        reason = "tool_use"
    elif isinstance(output.finish.matched, str):
        reason, sequence = "stop_sequence", output.finish.matched
    return {"stop_reason": reason, "stop_sequence": sequence}


def _usage(output: Output) -> Json:
    usage = Usage.of([output])
    return {"input_tokens": usage.prompt, "output_tokens": usage.sampled}
