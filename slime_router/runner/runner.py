"""The runner, for a Python program with one set of tasks."""

import os
from typing import Any

from slime_router.core.errors import RouterError
from slime_router.runner.report import Report
from slime_router.runner.run import Run, RunSettings
from slime_router.runner.task_set import TaskSet
from slime_router.runner.tasks import Source


class Runner:
    """Plays a group of episodes for each task, and gives their rewards to the router.

        async def agent(episode):
            reply = await ask(episode.base_url, episode.api_key, episode.messages)
            return float(episode.task["answer"] in reply)

        report = await Runner("tasks.jsonl", agent, group_size=8).run()

    With a `grader`, that gives the reward instead, even after the agent has raised or timed out. Either may also be a
    shell command. The other keywords are the flags of `slime-router run`, and `api_key` is the router's admin key.
    Progress is kept in `folder`; without one, each run begins anew.
    """

    def __init__(
        self,
        tasks: Source,
        agent: Any,
        grader: Any = None,
        *,
        api_key: str | None = None,
        folder: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        of_run = {name: options.pop(name) for name in RunSettings.__struct_fields__ if name in options}
        settings = RunSettings(folder=os.fspath(folder) if folder else None, **of_run)
        self._set = TaskSet(tasks=tasks, agent=agent, grader=grader, **options)
        if self._set.evaluate and settings.max_staleness is not None:
            raise RouterError("an evaluation has no trainer to wait for, so it takes no bound on staleness")
        self._run = Run([self._set], settings, api_key)

    async def run(self) -> Report:
        """Raises `RouterError` if a task cannot be used, if nearly all episodes fail, or if the router stays away."""
        report, name = await self._run.run(), self._set.name
        return report.evaluate[name][-1] if self._set.evaluate else report.train[name]
