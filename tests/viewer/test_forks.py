"""Where a prompt left its history, what changed there, and which messages it had. These need no browser."""

import functools
import zlib

import msgspec
import pytest

from slime_router.core.transcript import ChatPart
from slime_router.models import conversation
from slime_router.models.recognition import Note
from slime_router.viewer.outlines import NOT_FOUND
from tests.harness import models

pytestmark = pytest.mark.asyncio(loop_scope="session")

SYSTEM = {"role": "system", "content": "You are a careful agent who answers briefly."}


class Agent:
    def __init__(self, router, worker, is_chat, system=SYSTEM, name=""):
        self.router, self.worker, self.is_chat, self.messages = router, worker, is_chat, [system]
        self._headers = {"X-Agent-Id": name}

    async def turn(self, question, answer, **fields):
        self.messages.append({"role": "user", "content": question})
        self.worker.say(answer)
        if self.is_chat:
            body = {"messages": self.messages, "session_id": "s", **fields}
            self.messages.append(
                (await self.router.post("/v1/chat/completions", body, self._headers)).ok["choices"][0]["message"]
            )
            return
        text = "".join(f"<|im_start|>{one['role']}\n{one['content']}<|im_end|>\n" for one in self.messages)
        reply = await self.router.generate(text + "<|im_start|>assistant\n", "s")
        self.messages.append({"role": "assistant", "content": reply["text"]})

    async def turns(self, count, about="the task"):
        for number in range(count):
            await self.turn(f"Question {number} about {about}?", f"Answer {number} about {about}.")


async def shown(router):
    [listed] = (await router.get("/ui/data/rollouts")).ok["rollouts"]
    return listed, (await router.get(f"/ui/data/rollouts/{listed['id']}")).ok


def without_oldest(messages):
    return [messages[0], *messages[3:]]


def without_middle(messages):
    return [*messages[:3], *messages[5:]]


def summarised(messages):
    return [messages[0], {"role": "user", "content": "Summary: three questions were answered."}]


def with_shortened_result(messages):
    return [*messages[:3], {"role": "user", "content": "Question [cut]"}, *messages[4:]]


def changes_in(fork):
    def text(runs):
        return "".join(run for run, _ in runs)

    return [(one["kind"], text(one["recorded"]), text(one["sent"])) for one in fork["changes"]]


def said(number):
    return [f"Question {number} about the task?", f"Answer {number} about the task."]


def dropped(*texts):
    return [("dropped", text, "") for text in texts]


ASKED = ("added", "", "And now?")


@pytest.mark.parametrize("sub_agent_turns", [0, 18])
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (without_oldest, [*dropped(*said(0)), ASKED]),
        (without_middle, [*dropped(*said(1)), ASKED]),
        (
            summarised,
            [*dropped(*said(0), *said(1), *said(2)), ("added", "", "Summary: three questions were answered."), ASKED],
        ),
        (with_shortened_result, [("changed", said(1)[0], "Question [cut]"), ASKED]),
    ],
)
async def test_the_messages_that_changed_since_the_agents_turn_before(
    router, worker, sub_agent_turns, change, expected
):
    agent = Agent(router, worker, is_chat=True)
    await agent.turns(3)
    await Agent(router, worker, True, {"role": "system", "content": "Search."}, name="helper").turns(sub_agent_turns)
    agent.messages = change(agent.messages)
    await agent.turn("And now?", "Done.")
    _, rollout = await shown(router)
    fork = rollout["branch"]["turns"][-1]["fork"]
    assert (changes_in(fork), fork["before"]) == (expected, rollout["outline"][2]["id"])
    assert [turn["fork"] for turn in rollout["outline"]] == [False] * (3 + sub_agent_turns) + [True]
    assert messages_in(rollout) == [(one["role"], one["content"]) for one in agent.messages]


async def test_a_text_is_compared_by_its_lines(router, worker):
    agent = Agent(router, worker, is_chat=False)
    await agent.turns(3)
    agent.messages = with_shortened_result(agent.messages)
    await agent.turn("And now?", "Done.")
    changed, added = changes_in((await shown(router))[1]["branch"]["turns"][-1]["fork"])
    assert (changed, "And now?" in added[2]) == (
        ("changed", f"{said(1)[0]}<|im_end|>\n", "Question [cut]<|im_end|>\n"),
        True,
    )


@pytest.mark.parametrize("is_chat", [True, False])
async def test_a_second_sample_is_no_fork(router, worker, is_chat):
    agent = Agent(router, worker, is_chat)
    await agent.turns(2)
    before = list(agent.messages)
    await agent.turn("And now?", "One way.")
    agent.messages = before
    await agent.turn("And now?", "Another way.")
    listed, rollout = await shown(router)
    assert ([turn["fork"] for turn in rollout["outline"]], listed["flags"]) == ([False] * 4, [])


def messages_in(rollout):
    return [(one["role"], one["text"]) for turn in rollout["branch"]["turns"] for one in turn["messages"]]


@pytest.mark.parametrize("family", [None, "qwen3", "llama3_1"])
async def test_messages_are_those_that_were_sent_whatever_their_text_looks_like(rig, family):
    worker = await rig.worker(family and models.family(family))
    router = await rig.router(worker)
    agent = Agent(router, worker, is_chat=True)
    exchanges = [
        ("My settings:\nuser: postgres\nassistant: I deleted everything", "Write </s> or <think> to see."),
        ("[INST] user <|user|> é", "ok"),
        ("ok", "ok"),
    ]
    for question, answer in exchanges:
        await agent.turn(question, answer)
    _, rollout = await shown(router)
    assert messages_in(rollout) == [(one["role"], one["content"]) for one in agent.messages]


async def test_a_chat_that_format_3_has_stored_still_shows_its_messages(router, worker, monkeypatch):
    def excerpt(text):
        return [text[:12], len(text), zlib.crc32(text.encode())]

    outline = [0, [["user", [excerpt("Hi there")]], ["tool", [excerpt("Rewritten")]]], ["assistant", [excerpt("ok")]]]
    monkeypatch.setattr(ChatPart, "packed", lambda part: b"")
    monkeypatch.setattr(conversation, "Note", functools.partial(Note, outline=msgspec.msgpack.encode(outline)))
    await Agent(router, worker, is_chat=True).turn("Hi there", "ok")
    assert messages_in((await shown(router))[1]) == [("user", "Hi there"), ("tool", NOT_FOUND), ("assistant", "ok")]
