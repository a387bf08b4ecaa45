"""`run`."""

import asyncio
import logging
import signal
from pathlib import Path
from typing import Annotated, Any

import msgspec
from cyclopts import Parameter
from rich.console import Console

from slime_router.cli.progress import ConsoleHandler, printable, show_progress, show_report
from slime_router.core.errors import RouterError
from slime_router.core.urls import base_url
from slime_router.runner import Report, Runner
from slime_router.runner.commands import Commands
from slime_router.runner.runner import folder_for
from slime_router.runner.shell import Shell


def run(
    tasks: Path,
    /,
    *,
    agent: str,
    grader: str,
    url: str = "127.0.0.1:30000",
    group_size: int = 8,
    passes: int = 1,
    timeout: float = 3600,
    grader_timeout: float = 600,
    concurrency: int | None = None,
    max_staleness: int | None = None,
    reader: str | None = None,
    evaluate: bool = False,
    temperature: float | None = None,
    favour_informative: Annotated[bool, Parameter(alias="--favor-informative")] = False,
    prompt_field: str = "prompt",
    require: tuple[str, ...] = (),
    session: str = "{}",
    folder: Path | None = None,
    restart: bool = False,
    admin_key: Annotated[str | None, Parameter(env_var="SLIME_ROUTER_ADMIN_KEY")] = None,
) -> int:
    """Run an agent on tasks, in groups, and give the rewards. The same command goes on where it stopped.

    Args:
        tasks: A JSONL, JSON, CSV or Parquet file.
        agent: A shell command. It gets OPENAI_BASE_URL and the like, and the prompt in TASK_PROMPT and on standard
            input.
        grader: A shell command. It gets TASK_FILE, AGENT_OUTPUT and AGENT_STATUS, and prints the reward as its last
            line.
        url: The router.
        group_size: Episodes for each task, in each pass.
        passes: How many times to go through the tasks.
        timeout: Seconds for an agent, not counting pauses of the fleet. Then it is ended, and the grader runs.
        grader_timeout: Seconds for a grader. Then the episode fails.
        concurrency: Episodes at once. Default: as many as keep the workers full, if this machine has room for them.
        max_staleness: Start only groups that a trainer with this bound will still be able to use.
        reader: That trainer's name as a reader. Default: `trainer`, or else the only reader of groups.
        evaluate: Report the mean reward, its standard error and pass@k, and train nothing.
        temperature: Forced on every call. Default: 1 for training, and the agent's own for an evaluation.
        favour_informative: Let a task sit out some passes while the rewards within its groups are all equal.
        prompt_field: The field of a task that has its prompt, as text or as messages.
        require: Other fields that every task must have.
        session: Fields for each session, as JSON, such as sampling_params or max_length.
        folder: For the run's progress, its report and the output of failed episodes. Default: under XDG_STATE_HOME.
        restart: Begin again from the first task.
        admin_key: The router's --admin-key. The agent and the grader never get it.
    """
    url, tasks = base_url(url), tasks.expanduser().absolute()
    try:
        settings: Any = msgspec.json.decode(session, type=dict)
    except msgspec.DecodeError as error:
        raise RouterError(f"--session must be a JSON object: {error}") from None
    played_with = settings if temperature is None else settings | {"temperature": temperature}
    identity = tasks, Path.cwd(), url, agent, grader, group_size, evaluate, prompt_field, played_with
    folder = folder.expanduser() if folder else folder_for(tasks.stem, *identity)
    shell = Shell()
    commands = Commands(shell, agent, grader, admin_key)
    runner = Runner(
        tasks,
        commands.agent,
        commands.grader,
        url=url,
        api_key=admin_key,
        group_size=group_size,
        passes=passes,
        timeout=timeout,
        grader_timeout=grader_timeout,
        concurrency=concurrency,
        max_staleness=max_staleness,
        reader=reader,
        evaluate=evaluate,
        temperature=temperature,
        favour_informative=favour_informative,
        prompt_field=prompt_field,
        require=require,
        session=settings,
        folder=folder,
        restart=restart,
    )
    console, progress = (
        Console(stderr=to_errors, markup=False, highlight=False, emoji=False, soft_wrap=True)
        for to_errors in (False, True)
    )
    logger = logging.getLogger("slime_router.runner")
    logger.addHandler(ConsoleHandler(progress))
    logger.setLevel(logging.INFO)
    progress.print(f"rollouts: {url}/ui\nprogress and failed episodes: {folder}")
    try:
        report = asyncio.run(_run(runner, shell, progress))
    except RouterError as error:
        raise RouterError(printable(str(error))) from None
    except (KeyboardInterrupt, asyncio.CancelledError):
        progress.print("stopped; the same command goes on from here")
        return 130
    (folder / "report.json").write_bytes(msgspec.json.format(msgspec.json.encode(report)))
    show_report(console, report, evaluates=evaluate)
    return 0


async def _run(runner: Runner, shell: Shell, console: Console) -> Report:
    main = asyncio.current_task()
    assert main is not None
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, main.cancel)
    async with shell:
        showing = asyncio.create_task(show_progress(console, lambda: runner.tally))
        try:
            return await runner.run()
        finally:
            showing.cancel()
            await asyncio.wait([showing])
