"""A step of slime or miles, made of the groups that a running `slime-router run` has played."""

import itertools
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from slime_router.core.rows import Group, Row
from slime_router.core.sampling import Json
from slime_router.integrations import settings
from slime_router.integrations.branches import BranchMaker, TrainerCall
from slime_router.integrations.connection import RouterConnection
from slime_router.integrations.episodes import follow_trainers_workers
from slime_router.integrations.samples import REPORTED, SESSION, Branches
from slime_router.integrations.settings import setting

# In the data source's metadata, which the trainer saves with each checkpoint: the cursor after each of the last steps.
# An asynchronous trainer has taken the next step's groups by the time that it saves.
CURSORS = "slime_router_cursors"
KEPT_CURSORS = 4


async def take_step(trainer: str, args: Any, step: int, data_source: Any) -> Any:
    sample_type = import_module(f"{trainer}.utils.types").Sample
    settings.check(args, sample_type(), _problems(args))
    router = RouterConnection(settings.router_url(args), setting(args, "admin_key"))
    cursors = data_source.metadata.get(CURSORS, {})
    sampling: Json = {"top_p": args.rollout_top_p, "top_k": getattr(args, "rollout_top_k", -1)}
    if trainer == "slime" and args.rollout_top_p != 1:
        sampling["custom_params"] = {"return_top_p_token_ids": True}

    def state() -> Any:
        return import_module(f"{trainer}.rollout.sglang_rollout").GenerateState(args)

    maker = BranchMaker(TrainerCall(args, sampling, False, state), router, sample_type())
    query = {name: setting(args, name) for name in ("max_staleness", "reader", "informative")} | maker.query
    async with router.client:
        await follow_trainers_workers(router, args)
        page = await router.client.groups(args.rollout_batch_size, cursor=cursors.get(step - 1), arrays=True, **query)
        if len(page["groups"]) < args.rollout_batch_size:
            advice = "give the runner more passes, or lower --num-rollout"
            raise settings.refuse(args, f"the runner's tasks ran out in step {step}: {advice}")
        first = step * args.rollout_batch_size
        groups = [await _group(args, maker, sample_type, group, first + at) for at, group in enumerate(page["groups"])]
        if step + 1 == getattr(args, "num_rollout", None):
            await router.client.done()
    earlier = {number: cursor for number, cursor in cursors.items() if step - KEPT_CURSORS < number < step}
    data_source.metadata[CURSORS] = earlier | {step: page["next_cursor"]}
    metrics = {f"slime_router/skipped_{cause}": count for cause, count in page["skipped"].items()}
    return import_module(f"{trainer}.rollout.base_types").RolloutFnTrainOutput(samples=groups, metrics=metrics)


def _problems(args: Any) -> Iterator[str]:
    if getattr(args, "offload_rollout", False):
        yield "leave out --colocate and --offload-rollout: the runner's episodes go on while the trainer trains"
    if getattr(args, "save", None) and not args.rollout_global_dataset:
        yield "leave out --disable-rollout-global-dataset, without which a checkpoint has no place for the cursor"
    if getattr(args, "eval_interval", None) and args.eval_function_path == args.rollout_function_path:
        yield "evaluate in the runner's run file and leave out --eval-interval, or name another --eval-function-path"
    if getattr(args, "dynamic_sampling_filter_path", None):
        yield "set slime_router_informative in place of --dynamic-sampling-filter-path"


async def _group(args: Any, maker: BranchMaker, sample_type: Any, group: Group, number: int) -> list[Branches]:
    """A member that failed gets a stand-in, since the trainer counts on each group's size."""
    size, members = args.n_samples_per_prompt, list[Branches]()
    rollouts = [list(rows) for _, rows in itertools.groupby(group["trajectories"], lambda row: row["rollout_id"])]
    if len(rollouts) + group["failed"] != size:
        raise settings.refuse(args, f"give the runner --group-size {size}, as --n-samples-per-prompt has it")

    def new_sample(row: Row) -> Any:
        metadata = (row["metadata"] or {}) | {SESSION: f"{row['session_id']}-{len(members)}", REPORTED: True}
        return sample_type(
            group_index=number, index=number * size + len(members), prompt=row["prompt"], metadata=metadata
        )

    for rows in rollouts:
        _require_same_sampling(args, rows)
        members.append(await maker.branches(new_sample(rows[0]), [row for row in rows if any(row["loss_mask"])]))
        members[-1].reward = maker.as_trainers(rows[0]["reward"] or 0.0, rows[0]["parts"])
    while len(members) < size:
        members.append(maker.stand_in(new_sample(rollouts[0][0]), members[0].reward))
    return members


def _require_same_sampling(args: Any, rows: list[Row]) -> None:
    """The trainer computes its own logprobs by its own flags."""
    for turn in (turn for row in rows for turn in row["turns"]):
        for name in ("temperature", "top_p"):
            ours, theirs = turn["sampling_params"].get(name, 1), getattr(args, f"rollout_{name}")
            if ours != theirs:
                flag = f"--rollout-{name.replace('_', '-')}"
                raise settings.refuse(
                    args, f"the runner samples with {name} {ours}, and {flag} is {theirs}: make them equal"
                )
