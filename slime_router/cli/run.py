"""`run`."""

import asyncio
import logging
import signal
from pathlib import Path
from typing import Annotated, Any

import msgspec
from cyclopts import Parameter
from msgspec.structs import replace
from rich.console import Console

from slime_router.cli.progress import ConsoleHandler, printable, show_progress, show_report
from slime_router.core.errors import RouterError
from slime_router.core.urls import base_url
from slime_router.runner.report import RunReport, write_report
from slime_router.runner.run import Run, RunSettings, folder_for
from slime_router.runner.run_file import read_run_file, split
from slime_router.runner.task_set import TaskSet

NOT_SETTINGS = ("tasks", "evaluate", "admin_key")


def run(
    tasks: Path,
    /,
    *,
    agent: str | None = None,
    grader: str | None = None,
    setup: str | None = None,
    teardown: str | None = None,
    group_grader: str | None = None,
    show: tuple[str, ...] | None = None,
    url: str | None = None,
    group_size: int | None = None,
    passes: int | None = None,
    shuffle: bool | None = None,
    seed: int | None = None,
    timeout: float | None = None,
    grader_timeout: float | None = None,
    policy_reward: float | None = None,
    concurrency: int | None = None,
    ray: bool | None = None,
    max_staleness: int | None = None,
    reader: str | None = None,
    evaluate: bool = False,
    temperature: float | None = None,
    favour_informative: Annotated[bool | None, Parameter(alias="--favor-informative")] = None,
    prompt_field: str | None = None,
    require: tuple[str, ...] | None = None,
    session: str | None = None,
    folder: Path | None = None,
    restart: bool = False,
    admin_key: Annotated[str | None, Parameter(env_var="SLIME_ROUTER_ADMIN_KEY")] = None,
) -> int:
    """Run an agent on tasks, in groups, and give the rewards. The same command goes on where it stopped.

    A run file is TOML. Its keys are these flags, and those at its top hold for every set of tasks:

    ```toml
    agent = "python agent.py"
    grader = "python grade.py"

    [train.maths]
    tasks = "maths.jsonl"
    weight = 3              # three groups for each one of a set with weight 1

    [evaluate.held_out]
    tasks = "held_out.jsonl"
    every = 10              # weight versions
    ```

    Args:
        tasks: A JSONL, JSON, CSV or Parquet file of tasks, or a run file that ends in .toml.
        agent: A shell command, or module:function. A command gets OPENAI_BASE_URL and the like, TASK_ID, and the prompt
            in TASK_PROMPT and on standard input. Exit status 75 has the episode played again.
        grader: A shell command, or module:function. A command gets TASK_FILE, TRANSCRIPT_FILE, AGENT_OUTPUT and
            AGENT_STATUS, and prints the reward as its last line.
        setup: Runs before the agent, in its folder, with TASK_FILE.
        teardown: Runs after the grader, in the same folder, whatever has happened.
        group_grader: Gets a list of a group's transcripts in TRANSCRIPT_FILE, and prints a JSON list of their rewards.
        show: Fields of the task that the agent gets, as TASK_IMAGE for `image`.
        url: The router. Default: 127.0.0.1:30000.
        group_size: Episodes for each task, in each pass. Default: 8.
        passes: How many times to go through the tasks. Default: 1.
        shuffle: Play the tasks in another order in each pass.
        seed: Chooses those orders. Default: 0.
        timeout: Seconds for an agent, not counting waits in the router. Then the grader runs. Default: 3600.
        grader_timeout: Seconds for a grader, a setup or a teardown. Then the episode fails. Default: 600.
        policy_reward: Without a grader, the reward after a timeout or a failure that is the policy's. Default: 0 or
            the group's lowest, whichever is lower.
        concurrency: Episodes at once. Default: as many as keep the workers full, if the machines have room for them.
        ray: Play the episodes on the nodes of a Ray cluster: the one on this machine, or RAY_ADDRESS.
        max_staleness: Start only groups that a trainer with this bound will still be able to use.
        reader: That trainer's name as a reader. Default: `trainer`, or else the only reader of groups.
        evaluate: Report the mean reward, its standard error and pass@k, and train nothing. With a run file, play only
            its evaluations.
        temperature: Forced on every call. Default: 1 for training, and the agent's own for an evaluation.
        favour_informative: Let a task sit out some passes while the rewards within its groups are all equal.
        prompt_field: The field of a task that has its prompt, as text or as messages. A dot names a field inside
            another. Default: prompt.
        require: Other fields that every task must have.
        session: Fields for each session, as JSON, such as sampling_params or max_length.
        folder: For the run's progress, its reports and the output of failed episodes. Default: under XDG_STATE_HOME.
        restart: Begin again from the first task.
        admin_key: The router's --admin-key. The agent and the grader never get it.
    """
    flags = {name: value for name, value in locals().items() if value is not None and name not in NOT_SETTINGS}
    tasks = tasks.expanduser().absolute()
    flags |= {"folder": str(folder)} if folder else {}
    flags |= {"session": _session_in(session)} if session else {}
    if tasks.suffix.lower() == ".toml":
        sets, settings = read_run_file(tasks, flags, only_evaluations=evaluate)
        identity: tuple[object, ...] = tasks, base_url(settings.url)
    else:
        of_run, of_set = split(flags)
        if agent is None:
            raise RouterError("give an --agent, or a run file")
        sets, settings = [TaskSet(tasks=tasks, evaluate=evaluate, **of_set)], RunSettings(**of_run)
        identity = _identity_of(sets[0], base_url(settings.url))
    for one in sets:
        if not (one.grader or one.group_grader or callable(one.loaded("agent"))):
            raise RouterError("an agent that is a command needs a grader or a group grader")
    settings = replace(settings, folder=settings.folder or str(folder_for(tasks.stem, *identity)))
    return _run_and_report(Run(sets, settings, admin_key), settings, sets)


def _session_in(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise RouterError(f"--session must be a JSON object: {error}") from None


def _identity_of(one: TaskSet, url: str) -> tuple[object, ...]:
    """What makes a command the same command, with the same folder."""
    played_with = (one.session or {}) | ({} if one.temperature is None else {"temperature": one.temperature})
    return (
        one.tasks,
        Path.cwd(),
        url,
        one.agent,
        one.grader,
        one.group_size,
        one.evaluate,
        one.prompt_field,
        played_with,
    )


def _run_and_report(run: Run, settings: RunSettings, sets: list[TaskSet]) -> int:
    console, progress = (
        Console(stderr=to_errors, markup=False, highlight=False, emoji=False, soft_wrap=True)
        for to_errors in (False, True)
    )
    logger, folder = logging.getLogger("slime_router.runner"), Path(settings.folder or "").expanduser()
    logger.addHandler(ConsoleHandler(progress))
    logger.setLevel(logging.INFO)
    progress.print(f"rollouts: {base_url(settings.url)}/ui\nprogress and failed episodes: {folder}")
    try:
        report = asyncio.run(_run(run, progress))
    except RouterError as error:
        raise RouterError(printable(str(error))) from None
    except (KeyboardInterrupt, asyncio.CancelledError):
        progress.print("stopped; the same command goes on from here")
        return 130
    if sets[0].name:
        write_report(folder / "report.json", report)
    else:
        report.evaluate = {name: reports[-1:] for name, reports in report.evaluate.items()}
        write_report(folder / "report.json", report.train.get("") or report.evaluate[""][-1])
    show_report(console, report)
    return 0


async def _run(run: Run, console: Console) -> RunReport:
    main = asyncio.current_task()
    assert main is not None
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, main.cancel)
    showing = asyncio.create_task(show_progress(console, run))
    try:
        return await run.run()
    finally:
        showing.cancel()
        await asyncio.wait([showing])
