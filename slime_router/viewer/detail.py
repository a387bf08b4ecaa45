"""One rollout with one of its branches token by token, and a group's rollouts side by side."""

import codecs
import difflib
import re
from collections.abc import Sequence

import msgspec
import numpy as np

from radix.spelling import Vocabulary
from radix.trajectory import Tokens, flatten
from radix.trie import common_length
from radix.turn import ID_BYTES, Turn, unpack_ids
from slime_router.errors import RouterError
from slime_router.export.rows import PlannedRow
from slime_router.generation import Json
from slime_router.rollouts.groups.advantages import advantages
from slime_router.rollouts.model import Rollout
from slime_router.rollouts.trajectories import TRAINABLE, describe_turn, flags_of, trajectory_id
from slime_router.viewer.dialogue import context_messages, reply_message
from slime_router.viewer.summary import all_rows, mean_or_none, trained_rewards, version_label, why_not_exported

# A sampled token's state in a branch, one letter each.
TRAINS, ELSEWHERE, MASKED, DROPPED = "t", "e", "m", "d"
TOKENS_BEFORE_FORK, TOKENS_AFTER_FORK = 24, 120
TOKENS_AFTER_PARTING = 400
MAX_COMPARED = 16
LEAST_LIKELY = 10


def _main_row(rows: list[PlannedRow]) -> PlannedRow:
    return max(rows, key=lambda row: (row.status in TRAINABLE, row.turn))


def describe_rollout(rollout: Rollout, branch: int | None, vocabulary: Vocabulary) -> Json:
    maker, rows = all_rows(rollout, vocabulary)
    labels, by_leaf = rollout.labels, {row.turn: row for row in rows}
    described: Json = {
        "id": f"{rollout.id:x}",
        "session": rollout.session,
        "group_id": labels.group_id,
        "metadata": msgspec.json.format(labels.metadata, indent=0).decode(),
        "failed": rollout.failed,
        "outcome": rollout.outcome,
        "outline": [_outlined(rollout, turn, by_leaf.get(turn.id)) for turn in rollout.turns.values()],
        "branch": None,
    }
    if not rows:
        return described
    if branch is not None and branch not in rollout.turns:
        raise RouterError("this rollout has no such branch", 404)
    through = [row for row in rows if any(turn.id == branch for turn, _ in row.path(rollout))]
    row = by_leaf.get(branch or 0) or _main_row(through or rows)  # A branch may have grown since it was linked to.
    path = row.path(rollout)
    tokens = maker.tokens(path, row, rollout.setup)
    sampled = np.flatnonzero(~np.isnan(logprobs := flatten(path).logprobs))
    described["branch"] = {
        "leaf": f"{row.turn:x}",
        "trajectory": trajectory_id(rollout.id, row.turn),
        "length": len(tokens.ids),
        "trained": int(tokens.trains.sum()),
        "not_exported": why_not_exported(rollout, row),
        "least_likely": sampled[np.argsort(logprobs[sampled], kind="stable")[:LEAST_LIKELY]].tolist(),
        "turns": [_in_branch(rollout, turn, kept, tokens, vocabulary) for turn, kept in path],
    }
    return described


def _outlined(rollout: Rollout, turn: Turn, row: PlannedRow | None) -> Json:
    return {
        "id": f"{turn.id:x}",
        "parent": f"{turn.parent:x}" if turn.parent else None,
        "sampled": turn.length,
        "fork": turn.fork,
        "flags": flags_of(turn),
        "agent": turn.agent,
        "status": row and row.status,
        "not_exported": row and why_not_exported(rollout, row),
        "reward": row.reward.value if row and row.reward else None,
        "parts": row.reward.parts if row and row.reward else None,
    }


def _in_branch(rollout: Rollout, turn: Turn, kept: int, tokens: Tokens, vocabulary: Vocabulary) -> Json:
    """`tokens` are the row's, so what they do not train is not shown as trained."""
    logprobs, ids = turn.sampled_logprobs(), turn.sampled_ids()
    states = np.where(np.isnan(logprobs), MASKED, ELSEWHERE)
    states[:kept][~np.isnan(tokens.logprobs[turn.start : turn.start + kept])] = TRAINS
    states[kept:] = DROPPED
    context = vocabulary.decode(unpack_ids(turn.context))
    return describe_turn(turn, kept) | {
        "id": f"{turn.id:x}",
        "worker": turn.worker,
        "context": context,
        "ids": ids,
        "pieces": _pieces(ids, vocabulary),
        "logprobs": np.round(logprobs.astype(np.float64), 4).tolist(),
        "states": "".join(states.tolist()),
        "spans": [(version_label(span), span.end) for span in turn.spans],
        "messages": context_messages(context),
        "reply": reply_message(vocabulary.decode(ids[:kept]), context[-40:]),
        "fork": _fork(rollout, turn, tokens.ids[: turn.start].tobytes(), vocabulary) if turn.fork else None,
    }


def _pieces(ids: Sequence[int], vocabulary: Vocabulary) -> list[str]:
    """A character that spans tokens shows in the last of them."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return [decoder.decode(vocabulary.piece(token)) for token in ids]


def _whole(rollout: Rollout, turn: Turn) -> bytes:
    return flatten(rollout.path_to(turn)).ids.tobytes()


def _text(packed: bytes, start: int, end: int, vocabulary: Vocabulary) -> str:
    return vocabulary.decode(unpack_ids(packed[max(start, 0) * ID_BYTES : end * ID_BYTES]))


def _shared(first: bytes, second: bytes) -> int:
    return common_length(first, second, 0) // ID_BYTES


def _fork(rollout: Rollout, turn: Turn, prompt: bytes, vocabulary: Vocabulary) -> Json:
    """The prompt, beside the recorded history that it follows furthest without taking all of it."""
    earlier = [other for other in rollout.turns.values() if other.id < turn.id][-MAX_COMPARED:]
    if turn.link != "whole":
        earlier = [rollout.turns[turn.parent]]
    histories = (_whole(rollout, other) for other in reversed(earlier))
    left = (history for history in histories if not prompt.startswith(history))
    history = max(left, key=lambda history: _shared(history, prompt), default=b"")
    at = _shared(history, prompt)
    recorded, sent = (
        re.findall(r"\w+|\s|[^\w\s]+", _text(one, at, at + TOKENS_AFTER_FORK, vocabulary)) for one in (history, prompt)
    )
    changes = difflib.SequenceMatcher(None, recorded, sent, autojunk=False).get_opcodes()
    return {
        "cause": turn.fork,
        "position": at,
        "before": _text(prompt, at - TOKENS_BEFORE_FORK, at, vocabulary),
        "recorded": _marked(recorded, [(kind, start, end) for kind, start, end, _, _ in changes]),
        "sent": _marked(sent, [(kind, start, end) for kind, _, _, start, end in changes]),
    }


def _marked(words: list[str], changes: list[tuple[str, int, int]]) -> list[tuple[str, bool]]:
    """Runs of text, each with whether it differs. A lone space or mark that both have is no common ground."""
    runs: list[tuple[str, bool]] = []
    for kind, start, end in changes:
        text = "".join(words[start:end])
        differs = kind != "equal" or not any(map(str.isalnum, text))
        if runs and runs[-1][1] == differs:
            text = runs.pop()[0] + text
        runs.append((text, differs))
    return [run for run in runs if run[0]]


def describe_group(rollouts: list[Rollout], vocabulary: Vocabulary) -> Json:
    """The best first. Each of the others is shown from where it parts from that one."""
    all_plans = {rollout.id: all_rows(rollout, vocabulary)[1] for rollout in rollouts}
    given = {rollout.id: trained_rewards(rollout, all_plans[rollout.id]) for rollout in rollouts}
    rewards = {rollout: mean_or_none(own) for rollout, own in given.items()}
    trains = [one.id for one in rollouts if any(why_not_exported(one, row) is None for row in all_plans[one.id])]
    counted = {rollout: given[rollout] for rollout in trains if given[rollout]}
    advantage = dict(zip(counted, map(mean_or_none, advantages(list(counted.values()))), strict=True))
    rollouts = sorted(
        rollouts, key=lambda rollout: (rewards[rollout.id] is None, -(rewards[rollout.id] or 0), rollout.id)
    )
    plans = [all_plans[rollout.id] for rollout in rollouts]
    # A side call, such as one for a title, can be the last branch; the episode is the longest.
    leaves = [
        max((one.turns[row.turn] for row in rows), key=lambda turn: turn.end, default=None)
        for one, rows in zip(rollouts, plans, strict=True)
    ]
    packed = [_whole(rollout, leaf) if leaf else b"" for rollout, leaf in zip(rollouts, leaves, strict=True)]
    common = min((_shared(packed[0], other) for other in packed[1:] if other), default=0)
    members = []
    for rollout, rows, leaf, own in zip(rollouts, plans, leaves, packed, strict=True):
        parts_at = common if rollout is rollouts[0] else max(_shared(packed[0], own), common)
        members.append(
            {
                "id": f"{rollout.id:x}",
                "session": rollout.session,
                "leaf": leaf and f"{leaf.id:x}",
                "statuses": sorted({why_not_exported(rollout, row) or row.status for row in rows})
                or ["failed"] * rollout.failed,
                "flags": sorted({flag for turn in rollout.turns.values() for flag in flags_of(turn)}),
                "reward": rewards[rollout.id],
                "advantage": advantage.get(rollout.id),
                "turns": len(rollout.turns),
                "length": len(own) // ID_BYTES,
                "parts_at": parts_at,
                "as_the_best": _text(own, max(common, parts_at - TOKENS_AFTER_FORK), parts_at, vocabulary),
                "own": _text(own, parts_at, parts_at + TOKENS_AFTER_PARTING, vocabulary),
            }
        )
    before = _text(packed[0], common - TOKENS_AFTER_FORK, common, vocabulary)
    mean = mean_or_none([rewards[rollout] or 0.0 for rollout in counted])
    return {"common": common, "before": before, "mean": mean, "members": members}
