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
