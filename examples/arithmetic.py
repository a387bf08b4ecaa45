"""An `openai-agents` agent and a grader, on arithmetic from `reasoning-gym`. The runner does the rest.

pip install openai-agents reasoning-gym
python examples/arithmetic.py --evaluate    # on tasks that never train
python examples/arithmetic.py               # for a trainer, such as grpo.py or trl_grpo.py
"""

import argparse
import asyncio
import random
import re

import agents
import openai
import reasoning_gym

from slime_router import Runner

SUMS = reasoning_gym.create_dataset("basic_arithmetic", size=4000, seed=0, min_terms=2, max_terms=2, max_digits=1)
HELD_OUT = 128
sdk = openai.AsyncOpenAI(api_key="each episode has its own")
agents.set_tracing_disabled(True)


async def agent(episode):
    endpoint = sdk.with_options(base_url=episode.base_url, api_key=episode.api_key)
    model = agents.OpenAIChatCompletionsModel("policy", endpoint)
    solver = agents.Agent(name="Solver", instructions="Give only the number.", model=model)
    return (await agents.Runner.run(solver, episode.prompt)).final_output


async def grader(attempted):
    """The reply's last number is its answer."""
    numbers = re.findall(r"-?\d+", attempted.output or "")
    return SUMS.score_answer(numbers[-1] if numbers else None, attempted.task)


def main(options):
    tasks = list({task["metadata"]["expression"]: task for task in SUMS}.values())
    held_out, training = tasks[:HELD_OUT], tasks[HELD_OUT:]
    random.Random(options.seed).shuffle(training)
    session = {"sampling_params": {"temperature": 1.0, "max_new_tokens": 12}}
    shared = {"url": options.url, "prompt_field": "question", "session": session}
    if options.evaluate:
        runner = Runner(held_out[: options.tasks], agent, grader, group_size=1, evaluate=True, **shared)
    else:
        runner = Runner(training[: options.tasks], agent, grader, max_staleness=options.max_staleness, **shared)
    report = asyncio.run(runner.run())
    print(f"mean reward {report.mean_reward:.3f}, standard error {report.standard_error:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument("--evaluate", action="store_true")
    parser.add_argument("--seed", type=int, default=0, help="chooses the tasks that train, and their order")
    parser.add_argument("--tasks", type=int, help="play only this many")
    parser.add_argument("--max-staleness", type=int, default=1)
    main(parser.parse_args())
