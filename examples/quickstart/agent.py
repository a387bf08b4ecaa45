"""An agent with a calculator. The smallest models cannot write tool calls, so this one just names its sum."""

import re

import openai

sdk = openai.AsyncOpenAI(api_key="each episode has its own")
SYSTEM = "Write the sum that answers the question, such as 12 + 5. A calculator will work it out."


def calculator(text):
    found = re.search(r"(\d{1,9}) *\+ *(\d{1,9})", text)
    return f"The calculator gives {int(found[1]) + int(found[2])}." if found else "The calculator found no sum."


async def play(episode):
    chat = sdk.with_options(base_url=episode.base_url, api_key=episode.api_key).chat.completions

    async def ask(messages):
        reply = await chat.create(model="policy", messages=messages, max_tokens=16)
        return {"role": "assistant", "content": reply.choices[0].message.content or ""}

    messages = [{"role": "system", "content": SYSTEM}, *episode.messages]
    messages.append(await ask(messages))
    messages.append({"role": "user", "content": calculator(messages[-1]["content"]) + " What is the answer?"})
    await ask(messages)
