"""What the chat tests share."""

import json

import openai

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Look up the weather", "parameters": SCHEMA}}
]


def call_text(arguments):
    return f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': arguments})}\n</tool_call>"


CALL = call_text({"city": "Oslo"})


def sdk(rig, router, session=None):
    base = router.url + (f"/sessions/{session}" if session else "")
    client = openai.AsyncOpenAI(base_url=f"{base}/v1", api_key="none", max_retries=0)
    rig.push_async_callback(client.close)
    return client


def said(completion):
    return completion.choices[0].message.model_dump(exclude_none=True)


async def reasoning_chat(router, worker, session, turns, words=20, messages=None):
    """A template that drops old reasoning makes every turn of it a fork. Returns its messages."""
    messages = messages or []
    for _ in range(turns):
        number = len(messages)
        messages.append({"role": "user", "content": f"Question {number}?" + " Why" * words})
        worker.say(
            "\n" * ("glm" in worker.model.name),
            f"<think>\nThought {session}{' hmm' * words}\n</think>\n\nAnswer {number}.",
        )
        answer = await router.post("/v1/chat/completions", {"messages": messages, "session_id": session})
        messages.append(answer.ok["choices"][0]["message"])
    return messages
