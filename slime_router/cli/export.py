"""`export`."""

import hashlib
import sys
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter
from rich.console import Console
from rich.progress import BarColumn, Progress, TimeElapsedColumn

from slime_router.core.advantages import Baseline
from slime_router.core.errors import RouterError
from slime_router.core.urls import base_url
from slime_router.rollouts.filters import Filter, Layout
from slime_router.rollouts.pages.taking import GroupOptions
from slime_router.rollouts.trajectories import TRAINABLE, Flag
from slime_router.training import files, images, sources
from slime_router.training.formats import Format


def export(
    *,
    out: Path,
    url: str | None = None,
    data_dir: Path | None = None,
    format: Format = "jsonl",
    session_id: str | None = None,
    group_id: str | None = None,
    metadata: tuple[str, ...] = (),
    evaluation: bool = False,
    rewarded: bool = False,
    model: str | None = None,
    agent: str | None = None,
    flag: tuple[Flag, ...] = (),
    without_flag: tuple[Flag, ...] = (),
    min_reward: float | None = None,
    max_reward: float | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    since: float | None = None,
    until: float | None = None,
    version: str | None = None,
    min_version: str | None = None,
    max_staleness: int | None = None,
    mask_stale: bool = False,
    include: tuple[Literal["aborted", "trimmed", "abandoned"], ...] = (),
    per_turn: bool = False,
    layout: Layout = "flat",
    group_size: int | None = None,
    informative: bool = False,
    no_normalize: bool = False,
    leave_one_out: bool = False,
    rolled_back: bool = False,
    routed_experts: bool = False,
    experts_top_k: int | None = None,
    top_logprobs: bool = False,
    groups_by_id: bool = False,
    allow_missing_masks: bool = False,
    processor: str | None = None,
    trust_remote_code: bool = False,
    cursor_file: Path | None = None,
    step: int = 0,
    admin_key: Annotated[str | None, Parameter(env_var="SLIME_ROUTER_ADMIN_KEY")] = None,
) -> None:
    """Write trajectories to a file.

    Args:
        out: The file to write.
        url: A running router to read from.
        data_dir: A router's data folder to read from, whether or not the router runs.
        metadata: Only rollouts whose metadata has each KEY=VALUE.
        evaluation: Only the rollouts with `train: false`, which are otherwise left out.
        rewarded: Only trajectories with a reward.
        model: Train only the turns that asked for this model.
        agent: Train only this agent's turns. An empty name is the main agent.
        flag: Only trajectories with these flags.
        without_flag: Only trajectories with none of these flags.
        min_reward: Only trajectories with at least this reward.
        max_reward: Only trajectories with at most this reward.
        min_length: Only trajectories of at least this many tokens.
        max_length: Only trajectories of at most this many tokens.
        since: Only trajectories whose last turn is from this Unix time or later.
        until: Only trajectories whose last turn is from this Unix time or earlier.
        version: Only trajectories with a token of this weight version.
        min_version: Leave out trajectories with a token from before this weight version.
        max_staleness: Leave out trajectories with a token more than this many versions behind the fleet.
        mask_stale: Keep such trajectories, and mask only their old tokens.
        include: Statuses to export beside `completed` and `truncated`.
        per_turn: One row for each turn, not for each trajectory.
        layout: `tree` writes each shared prefix once. It is for the jsonl format.
        group_size: Only complete groups, with an advantage in each row. A group that is only named has this many
            rollouts.
        informative: Skip groups whose rewards are all equal.
        no_normalize: Do not divide advantages by the standard deviation.
        leave_one_out: Take each rollout's baseline over the others of its group.
        rolled_back: Keep the groups that were sampled by weights which were later rolled back.
        routed_experts: Add the routed experts.
        experts_top_k: Experts per layer and token, to shape them for slime and verl.
        top_logprobs: Add the sampler's likeliest tokens.
        groups_by_id: The reader of a slime or trl file takes each baseline over a group's id, and not by position.
        allow_missing_masks: Write rows with a top_p below 1 and no sampling masks, for a slime whose --rollout-top-p is
            1.
        processor: The model whose processor reads the images, for slime and tinker.
        trust_remote_code: Let that processor run its own code.
        cursor_file: Take only the rollouts finished since the last export with this file, and update it.
        step: The `rollout_id` of a slime file.
        format: The trainer or file type to write for.
        session_id: Only this session's rollouts.
        group_id: Only this group's rollouts.
        admin_key: The router's --admin-key.
    """
    if (url is None) == (data_dir is None):
        raise RouterError("give either --url or --data-dir")
    if mask_stale and min_version is None and max_staleness is None:
        raise RouterError("--mask-stale needs --min-version or --max-staleness")
    if (max_staleness or 0) < 0:
        raise RouterError("--max-staleness cannot be negative")
    if layout == "tree" and format != "jsonl":
        raise RouterError("--layout tree needs --format jsonl")
    if not all("=" in pair for pair in metadata):
        raise RouterError("--metadata takes KEY=VALUE")
    if (informative or no_normalize or leave_one_out) and group_size is None:
        raise RouterError("--informative, --no-normalize and --leave-one-out need --group-size")
    if group_size is not None and (group_size < 1 or session_id):
        raise RouterError("--group-size must be positive, and cannot go with --session-id")
    if format == "tinker" and group_size is None:
        raise RouterError("--format tinker needs --group-size, since a Datum holds advantages")
    baseline: Baseline = "leave_one_out" if leave_one_out else "mean"
    grouping = GroupOptions(group_size, informative, not no_normalize, baseline) if group_size else None
    wanted = Filter(
        metadata=dict(pair.split("=", 1) for pair in metadata),
        train=False if evaluation else None,
        model=model,
        agent=agent,
        flag=flag,
        without_flag=without_flag,
        layout=layout,
        session_id=session_id,
        group_id=group_id,
        status=(*TRAINABLE, *include),
        rewarded=rewarded,
        rolled_back=rolled_back if grouping else None,
        min_reward=min_reward,
        max_reward=max_reward,
        min_length=min_length,
        max_length=max_length,
        since=since,
        until=until,
        version=version,
        min_version=min_version,
        max_staleness=max_staleness,
        mask_stale=mask_stale,
        per_turn=per_turn,
        routed_experts=routed_experts,
        text=format == "slime",
        messages=format == "messages",
        top_p=True,
        top_logprobs=top_logprobs,
    )
    if data_dir:
        opened = sources.from_folder(data_dir.expanduser(), wanted, grouping)
    else:
        reader = _reader_of(cursor_file) if cursor_file else None
        opened = sources.from_router(base_url(url or ""), admin_key, wanted, grouping, reader)
    out = out.expanduser()
    target = files.ExportFile(
        out,
        format,
        cursor_file and cursor_file.expanduser(),
        step,
        experts_top_k,
        bool(grouping),
        groups_by_id=groups_by_id,
        needs_masks=not allow_missing_masks,
        processor=images.load_processor(processor, trust_remote_code) if processor else None,
    )
    console = Console(stderr=True)
    columns = ("exporting", BarColumn(), "{task.completed} rows", TimeElapsedColumn())
    with (
        opened as source,
        Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress,
    ):
        task = progress.add_task("", total=None)
        count, warnings = files.export(source, wanted, target, lambda rows: progress.advance(task, rows))
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    print(f"wrote {count} rows to {out}")


def _reader_of(cursor_file: Path) -> str:
    path = cursor_file.expanduser().resolve()
    return f"export-{path.stem:.40}-{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
