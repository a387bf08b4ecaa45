"""Writing a response of the Responses API, whole or as events."""

import itertools
import json
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from slime_router.core.sampling import Json
from slime_router.generate.output import Output
from slime_router.protocols.base import Writer
from slime_router.protocols.chat import LiveChoices, Usage, call_id, free_text_of
from slime_router.protocols.openai.responses_items import ClientTool, encode_reasoning
from slime_router.web.exchange import ServerEvent

# For each item that holds text, the type of its part. Its events are named after that.
PARTS = {"reasoning": "reasoning_text", "message": "output_text"}
# For each kind of call, the field that the model fills, and the name of that field's events.
CALLS = {
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}

Keep = Callable[[int, list[Json]], Awaitable[None]]  # Stores a response's output with a rollout.


class ResponseWriter(Writer):
    """A whole reply is made by the same steps as a stream, so the two cannot differ."""

    def __init__(self, head: Json, targets: dict[str, ClientTool], keep: Keep) -> None:
        self._head = head
        self._targets = targets
        self._keep = keep
        self._rollout = 0
        self._live = LiveChoices()
        self._numbers = itertools.count()
        self._begun = False
        self._items: list[Json] = []  # Those that are done.
        self._open: Json | None = None
        self._open_text: list[str] = []

    def reply(self, outputs: list[Output]) -> bytes:
        self.events(0, outputs[0])
        return msgspec.json.encode(self._finished(outputs[0]))

    def events(self, index: int, output: Output) -> list[ServerEvent]:
        events = [] if self._begun else self.keep_alive()
        reasoning, content = self._live.news(index, output)
        if reasoning:
            events += self._write("reasoning", reasoning)
        if content:
            events += self._write("message", content)
        if output.finish is None:
            return events
        calls = output.parsed().calls
        if not calls and not self._has_message:
            events += self._write("message", "")
        events += self._close()
        for call in calls:
            events += self._call(self._call_item(call, output))
        self._rollout = output.rollout
        response = self._finished(output)
        return [*events, self._event(response["status"], response=response)]

    async def commit(self) -> None:
        await self._keep(self._rollout, self._items)

    def keep_alive(self) -> list[ServerEvent]:
        """An event and not a comment, since some clients time out between events."""
        kinds = ["in_progress"] if self._begun else ["created", "in_progress"]
        self._begun = True
        return [self._event(kind, response=self._head | {"status": "in_progress", "output": []}) for kind in kinds]

    def last_events(self, outputs: list[Output]) -> list[ServerEvent]:
        return []

    @property
    def _has_message(self) -> bool:
        return any(item and item["type"] == "message" for item in (*self._items, self._open))

    def _event(self, kind: str, **content: Any) -> ServerEvent:
        name = f"response.{kind}"
        return ServerEvent(msgspec.json.encode({"type": name, "sequence_number": next(self._numbers), **content}), name)

    def _place(self, item: Json) -> Json:
        return {"item_id": item["id"], "output_index": len(self._items), "content_index": 0}

    def _write(self, kind: str, text: str) -> list[ServerEvent]:
        """Add to the open item if it is of this kind, and else open a new one."""
        events = []
        if self._open is None or self._open["type"] != kind:
            events += self._close()
            self._open = self._text_item(kind)
            events.append(self._event("output_item.added", output_index=len(self._items), item=self._open))
            events.append(self._event("content_part.added", **self._place(self._open), part=_part(kind, "")))
        self._open_text.append(text)
        return [*events, self._event(f"{PARTS[kind]}.delta", **self._place(self._open), delta=text, logprobs=[])]

    def _close(self) -> list[ServerEvent]:
        if self._open is None:
            return []
        item, kind, text = self._open, self._open["type"], "".join(self._open_text)
        self._open, self._open_text = None, []
        item |= {"status": "completed", "content": [_part(kind, text)]}
        if kind == "reasoning":
            item["encrypted_content"] = encode_reasoning(text)
        return [
            self._event(f"{PARTS[kind]}.done", **self._place(item), text=text, logprobs=[]),
            self._event("content_part.done", **self._place(item), part=_part(kind, text)),
            self._done(item),
        ]

    def _done(self, item: Json) -> ServerEvent:
        self._items.append(item)
        return self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _call_item(self, call: Json, output: Output) -> Json:
        target, arguments = self._targets.get(call["name"], ClientTool(call["name"])), call["arguments"]
        item: Json = {"call_id": call_id("call_", output), "name": target.name, "status": "completed"}
        if target.namespace:
            item["namespace"] = target.namespace
        as_json = json.dumps(arguments, ensure_ascii=False)
        if not target.is_custom:
            return item | {"id": self._item_id("fc"), "type": "function_call", "arguments": as_json}
        return item | {"id": self._item_id("ctc"), "type": "custom_tool_call", "input": free_text_of(arguments)}

    def _item_id(self, prefix: str) -> str:
        """An item's id holds the response's id, by which a later `item_reference` finds the item."""
        return f"{prefix}_{self._head['id'].removeprefix('resp_')}{len(self._items):08x}"

    def _text_item(self, kind: str) -> Json:
        if kind == "reasoning":
            return {"id": self._item_id("rs"), "type": kind, "status": "in_progress", "summary": [], "content": []}
        return {"id": self._item_id("msg"), "type": kind, "status": "in_progress", "role": "assistant", "content": []}

    def _call(self, item: Json) -> list[ServerEvent]:
        field, kind = CALLS[item["type"]]
        place = {"item_id": item["id"], "output_index": len(self._items)}
        empty = item | {field: "", "status": "in_progress"}
        return [
            self._event("output_item.added", output_index=len(self._items), item=empty),
            self._event(f"{kind}.delta", **place, delta=item[field]),
            self._event(f"{kind}.done", **place, name=item["name"], **{field: item[field]}),
            self._done(item),
        ]

    def _finished(self, output: Output) -> Json:
        counts = Usage.of([output])
        usage = {
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
            "output_tokens": counts.sampled,
            "output_tokens_details": {"reasoning_tokens": 0},  # Clients require it. We do not count them apart.
            "total_tokens": counts.prompt + counts.sampled,
        }
        response = self._head | {"status": "completed", "output": self._items, "usage": usage}
        if output.finish_type == "stop":
            return response
        reason = "max_output_tokens" if output.finish_type == "length" else None
        return response | {"status": "incomplete", "incomplete_details": {"reason": reason}}


def _part(kind: str, text: str) -> Json:
    if kind == "reasoning":
        return {"type": PARTS[kind], "text": text}
    return {"type": PARTS[kind], "text": text, "annotations": []}
