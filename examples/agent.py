"""An ordinary `openai-agents` agent. Nothing in it knows of the router; only its base URL points there.

OPENAI_BASE_URL=http://127.0.0.1:30000/sessions/trip-1/v1 OPENAI_API_KEY=none python examples/agent.py
"""

from typing import Literal

from agents import Agent, ModelSettings, Runner, function_tool, set_default_openai_api, set_tracing_disabled


@function_tool
def weather(city: Literal["Oslo", "Rome"]) -> str:
    """Today's weather in a city."""
    return {"Oslo": "Snow, -3 degrees.", "Rome": "Sun, 14 degrees."}[city]


set_default_openai_api("chat_completions")
set_tracing_disabled(True)
agent = Agent(
    name="Travel guide",
    instructions="Answer in one sentence.",
    model="policy",
    tools=[weather],
    # A very small model must be made to use its tool. The SDK lifts this after the first call.
    model_settings=ModelSettings(tool_choice="weather", max_tokens=64),
)

result = Runner.run_sync(agent, "What is the weather in Oslo?")
print(result.final_output)
result = Runner.run_sync(agent, [*result.to_input_list(), {"role": "user", "content": "And in Rome?"}])
print(result.final_output)
