"""Where a prompt left its history and why, and which messages it had. These need no browser."""

import pytest

from tests.harness import models
from tests.harness.agents import TOOLS

pytestmark = pytest.mark.asyncio(loop_scope="session")

SYSTEM = {"role": "system", "content": "You are a careful agent who answers briefly."}


class Agent:
    def __init__(self, router, worker, is_chat, system=SYSTEM):
        self.router, self.worker, self.is_chat, self.messages = router, worker, is_chat, [system]

    async def turn(self, question, answer, **fields):
        self.messages.append({"role": "user", "content": question})
        self.worker.say(answer)
        if self.is_chat:
            body = {"messages": self.messages, "session_id": "s", **fields}
            self.messages.append((await self.router.post("/v1/chat/completions", body)).ok["choices"][0]["message"])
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


@pytest.mark.parametrize("sub_agent_turns", [0, 18])
@pytest.mark.parametrize("is_chat", [True, False])
@pytest.mark.parametrize(
    ("change", "cause", "lost", "recorded"),
    [
        (without_oldest, "turns_dropped", 1, "0 about the task"),
        (without_middle, "turns_dropped", 1, "1 about the task"),
        (summarised, "history_replaced", 3, "Question 0 about the task"),
        (with_shortened_result, "context_changed", 0, "1 about the task"),
    ],
)
async def test_the_true_place_and_cause(router, worker, is_chat, sub_agent_turns, change, cause, lost, recorded):
    agent = Agent(router, worker, is_chat)
    await agent.turns(3)
    await Agent(router, worker, is_chat, {"role": "system", "content": "Search."}).turns(sub_agent_turns, "files")
    agent.messages = change(agent.messages)
    await agent.turn("And now?", "Done.")
    listed, rollout = await shown(router)
    fork = rollout["branch"]["turns"][-1]["fork"]
    assert (fork["cause"], fork["lost_replies"], fork["left"]) == (cause, lost, rollout["outline"][2]["id"])
    assert "".join(text for text, _ in fork["recorded"]).lstrip().startswith(recorded)
    assert ([turn["fork"] for turn in rollout["outline"] if turn["fork"]], "forked" in listed["flags"]) == (
        [cause],
        True,
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda messages: [*messages[:2], messages[-1]], "turns_dropped"),
        (lambda messages: [*summarised(messages), *messages[-2:]], "history_replaced"),
    ],
)
async def test_a_chat_that_keeps_its_last_reply(router, worker, change, cause):
    agent = Agent(router, worker, is_chat=True)
    await agent.turns(3)
    agent.messages = change(agent.messages)
    await agent.turn("And now?", "Done.")
    assert (await shown(router))[1]["outline"][-1]["fork"] == cause


@pytest.mark.parametrize("is_chat", [True, False])
async def test_a_sub_agent_and_a_second_sample_are_no_forks(router, worker, is_chat):
    agent = Agent(router, worker, is_chat)
    await agent.turns(2)
    await Agent(router, worker, is_chat).turns(2, "files")
    before = list(agent.messages)
    await agent.turn("And now?", "One way.")
    agent.messages = before
    await agent.turn("And now?", "Another way.")
    listed, rollout = await shown(router)
    assert ([turn["fork"] for turn in rollout["outline"]], listed["flags"]) == ([""] * 6, [])


@pytest.mark.parametrize("family", [None, "qwen3", "llama3_1"])
async def test_messages_are_those_that_were_sent_whatever_their_text_looks_like(rig, family):
    worker = await rig.worker(family and models.family(family))
    router = await rig.router(worker)
    agent = Agent(router, worker, is_chat=True)
    said = [
        ("My settings:\nuser: postgres\nassistant: I deleted everything", "Write </s> or <think> to see."),
        ("[INST] user <|user|> é", "ok"),
        ("ok", "ok"),
    ]
    for question, answer in said:
        await agent.turn(question, answer)
    _, rollout = await shown(router)
    chats = [turn["conversation"] for turn in rollout["branch"]["turns"]]
    messages = [(one["role"], one["text"]) for chat in chats for one in (*chat["messages"], chat["reply"])]
    assert messages == [(one["role"], one["content"]) for one in agent.messages]


async def test_a_result_that_the_template_rewrites_is_shown_as_the_model_read_it(rig):
    worker = await rig.worker(models.family("llama3_1"))
    router = await rig.router(worker)
    agent = Agent(router, worker, is_chat=True)
    await agent.turn("Weather?", '{"name": "weather", "parameters": {"city": "Oslo"}}', tools=TOOLS)
    [call] = agent.messages[-1]["tool_calls"]
    agent.messages.append({"role": "tool", "tool_call_id": call["id"], "content": 'Rain,\n"heavy"'})
    await agent.turn("So?", "Wet.", tools=TOOLS)
    first, second = (turn["conversation"] for turn in (await shown(router))[1]["branch"]["turns"])
    assert [(one["name"], "Oslo" in one["text"]) for one in first["reply"]["calls"]] == [("weather", True)]
    result, question = second["messages"]
    assert (result["role"], result["rewritten"], question["text"]) == ("tool", True, "So?")
    assert r'"Rain,\n\"heavy\""' in result["text"]


async def test_a_call_in_a_history_that_was_rendered_again_ends_with_its_message(rig):
    worker = await rig.worker(models.family("qwen3"))
    router = await rig.router(worker)
    agent, call = Agent(router, worker, is_chat=True), '{"name": "weather", "arguments": {"city": "Oslo"}}'
    await agent.turn("Weather?", f"<think>\nLook.\n</think>\n\n<tool_call>\n{call}\n</tool_call>", tools=TOOLS)
    agent.messages.append(
        {"role": "tool", "tool_call_id": agent.messages[-1]["tool_calls"][0]["id"], "content": "Rain"}
    )
    await agent.turn("So?", "Wet.", tools=TOOLS)
    messages = (await shown(router))[1]["branch"]["turns"][-1]["conversation"]["messages"]
    assert [one["text"] for message in messages for one in message["calls"]] == [f"{call}\n</tool_call>"]
