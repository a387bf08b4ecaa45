"""A group's rollouts side by side, with the advantages that its trainer gets."""

from typing import NamedTuple

from radix.spelling import Vocabulary
from radix.trie import common_length
from radix.turn import ID_BYTES
from slime_router.core.sampling import Json
from slime_router.rollouts.groups.readers import AdvantageOptions
from slime_router.rollouts.model import Rollout
from slime_router.rollouts.pages.planner import Planned
from slime_router.rollouts.pages.rows import PlannedRow, RowMaker
from slime_router.rollouts.pages.taking import with_advantages, with_lowest_reward
from slime_router.rollouts.trajectories import TRAINABLE, flags_of
from slime_router.viewer.detail import text_between
from slime_router.viewer.forks import tokens_through
from slime_router.viewer.summary import all_rows, mean_or_none, trained_rewards, why_not_exported

MOST_SHOWN = 64
MOST_BRANCHES_COMPARED = 16
TOKENS_BEFORE, TOKENS_AFTER = 120, 400


class Branch(NamedTuple):
    leaf: int
    tokens: bytes


def _shared(first: bytes, second: bytes) -> int:
    return common_length(first, second, 0) // ID_BYTES


def _branches(rollout: Rollout, rows: list[PlannedRow]) -> list[Branch]:
    """The branches that train, if any does.

    The longest comes first: a side call, such as one for a title, can be the last.
    """
    rows = [row for row in rows if row.status in TRAINABLE] or rows
    leaves = sorted((rollout.turns[row.turn] for row in rows), key=lambda turn: -turn.end)
    return [Branch(leaf.id, tokens_through(rollout, leaf)) for leaf in leaves[:MOST_BRANCHES_COMPARED]]


def _trained(rollouts: list[Rollout], choice: AdvantageOptions, vocabulary: Vocabulary) -> list[Planned]:
    maker = RowMaker(choice.filter_for(rollouts[0].labels.train), vocabulary)
    planned = [Planned(maker, rollout, maker.plan(rollout).rows) for rollout in rollouts if rollout.finished]
    return with_advantages(planned, choice.normalize, choice.baseline)


def describe_group(rollouts: list[Rollout], choice: AdvantageOptions | None, vocabulary: Vocabulary) -> Json:
    """The best first, and each other from where it parts from that one. Without a `choice` none has an advantage."""
    rollouts = with_lowest_reward(rollouts)
    trained = {one.rollout.id: one.rows for one in _trained(rollouts, choice, vocabulary)} if choice else {}
    plans = {rollout.id: all_rows(rollout, vocabulary)[1] for rollout in rollouts}
    rewards = {one.id: mean_or_none(trained_rewards(one, trained.get(one.id) or plans[one.id])) for one in rollouts}
    ranked = sorted(rollouts, key=lambda one: (one.id not in trained, rewards[one.id] is None, -(rewards[one.id] or 0)))
    shown = ranked if len(ranked) <= MOST_SHOWN else [*ranked[: MOST_SHOWN // 2], *ranked[-MOST_SHOWN // 2 :]]
    branches = [_branches(rollout, plans[rollout.id]) for rollout in shown]
    best = [branch.tokens for branch in branches[0]]
    compared = [next((one for one in own if one.tokens not in best), next(iter(own), None)) for own in branches]
    parting = [max((_shared(one.tokens, tokens) for tokens in best), default=0) if one else 0 for one in compared]
    first = best[0] if best else b""
    common = min((_shared(first, one.tokens) for one in compared[1:] if one), default=0)
    members = []
    for place, (rollout, own, branch) in enumerate(zip(shown, branches, compared, strict=True)):
        tokens, parts_at = branch.tokens if branch else b"", parting[place] if place else common
        rows = plans[rollout.id]
        statuses = {why_not_exported(rollout, row) or row.status for row in rows} | {rollout.outcome or "open"}
        members.append(
            {
                "id": f"{rollout.id:x}",
                "session": rollout.session,
                "leaf": branch and f"{branch.leaf:x}",
                "statuses": sorted(statuses - {"rewarded"}),
                "flags": sorted({flag for turn in rollout.turns.values() for flag in flags_of(turn)}),
                "reward": rewards[rollout.id],
                "advantages": sorted({row.advantage or 0.0 for row in trained.get(rollout.id, ())}),
                "turns": len(rollout.turns),
                "length": len(tokens) // ID_BYTES,
                "is_same": [one.tokens for one in own] == best and len(rows) == len(plans[shown[0].id]),
                "parts_at": parts_at,
                "as_the_best": text_between(tokens, max(common, parts_at - TOKENS_BEFORE), parts_at, vocabulary),
                "own": text_between(tokens, parts_at, parts_at + TOKENS_AFTER, vocabulary),
            }
        )
    return {
        "common": common,
        "before": text_between(first, common - TOKENS_BEFORE, common, vocabulary),
        "mean": mean_or_none([rewards[rollout] or 0.0 for rollout in trained]),
        "count": len(rollouts),
        "members": members,
    }
