"""One rollout, with one of its branches token by token."""

import codecs
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from radix.spelling import Vocabulary
from radix.trajectory import Tokens, flatten
from radix.turn import ID_BYTES, Turn, unpack_ids
from slime_router.core.errors import RouterError
from slime_router.core.sampling import Json
from slime_router.rollouts.model import Rollout
from slime_router.rollouts.pages.rows import PlannedRow
from slime_router.rollouts.training import masked_turns
from slime_router.rollouts.trajectories import TRAINABLE, describe_turn, trajectory_id
from slime_router.viewer.dialogue import Chats
from slime_router.viewer.forks import changes_at, forks_of
from slime_router.viewer.summary import all_rows, version_label, why_not_exported

# A sampled token's state in a branch, one letter each.
TRAINS, ELSEWHERE, MASKED, DROPPED = "t", "e", "m", "d"
LEAST_LIKELY = 10


def _chosen_row(
    rollout: Rollout, rows: list[PlannedRow], branch: int | None, find: str, vocabulary: Vocabulary
) -> PlannedRow:
    """A branch may have grown since it was linked to. Without one, it is the last that trains and has the text."""
    if branch is not None and branch not in rollout.turns:
        raise RouterError("this rollout has no such branch", 404)
    rows = sorted(rows, key=lambda row: (row.turn == branch, row.status in TRAINABLE, row.turn), reverse=True)
    if branch is not None:
        return next((row for row in rows if any(turn.id == branch for turn, _ in row.path(rollout))), rows[0])
    texts = ((row, vocabulary.decode(flatten(row.path(rollout)).ids.tolist())) for row in rows if find)
    return next((row for row, text in texts if find.lower() in text.lower()), rows[0])


def describe_rollout(rollout: Rollout, branch: int | None, find: str, vocabulary: Vocabulary) -> Json:
    maker, rows = all_rows(rollout, vocabulary)
    labels, by_leaf = rollout.labels, {row.turn: row for row in rows}
    described: Json = {
        "id": f"{rollout.id:x}",
        "session": rollout.session,
        "group_id": labels.group_id,
        "metadata": _labelled(msgspec.json.decode(labels.metadata)),
        "failed": rollout.failed,
        "outcome": rollout.outcome,
        "fault": rollout.fault if rollout.failed else None,
        "outline": [],
        "branch": None,
    }
    if not rows:
        return described
    row = _chosen_row(rollout, rows, branch, find, vocabulary)
    path = row.path(rollout)
    forks, chats = forks_of(rollout), Chats(rollout, vocabulary)
    messages = chats.along(path)
    tokens, masked = maker.tokens(rollout, path, row), masked_turns(rollout)
    sampled = np.flatnonzero(~np.isnan(logprobs := flatten(path).logprobs))
    described["outline"] = [
        _outlined(rollout, one, by_leaf.get(one.id), one.id in forks) for one in rollout.turns.values()
    ]
    described["branch"] = {
        "leaf": f"{row.turn:x}",
        "trajectory": trajectory_id(rollout.id, row.turn),
        "length": len(tokens.ids),
        "trained": int(tokens.trains.sum()),
        "not_exported": why_not_exported(rollout, row),
        "least_likely": sampled[np.argsort(logprobs[sampled], kind="stable")[:LEAST_LIKELY]].tolist(),
        "turns": [
            _in_branch(rollout, turn, kept, tokens, vocabulary, turn.id in masked)
            | {
                "messages": [message._asdict() for message in messages.get(turn.id, ())],
                "fork": changes_at(rollout, turn, forks[turn.id], chats, vocabulary) if turn.id in forks else None,
            }
            for turn, kept in path
        ],
    }
    return described


def _labelled(metadata: object) -> list[Json]:
    """As text, since a browser would round a long number. A plain value can be searched for."""
    if not isinstance(metadata, dict):
        return [] if metadata is None else [{"key": "metadata", "value": msgspec.json.encode(metadata).decode()}]
    return [
        {
            "key": key,
            "value": value if isinstance(value, str) else msgspec.json.encode(value).decode(),
            "is_plain": not isinstance(value, dict | list),
        }
        for key, value in metadata.items()
    ]


def _outlined(rollout: Rollout, turn: Turn, row: PlannedRow | None, is_fork: bool) -> Json:
    return {
        "id": f"{turn.id:x}",
        "parent": f"{turn.parent:x}" if turn.parent else None,
        "sampled": turn.length,
        "fork": is_fork,
        "flags": turn.flags,
        "agent": turn.agent,
        "status": row and row.status,
        "not_exported": row and why_not_exported(rollout, row),
        "reward": row.reward.value if row and row.reward else None,
        "parts": row.reward.parts if row and row.reward else None,
    }


def _rounded(logprobs: ArrayLike) -> list[float]:
    return list(np.round(np.asarray(logprobs, np.float64), 4).tolist())


def _in_branch(
    rollout: Rollout, turn: Turn, kept: int, tokens: Tokens, vocabulary: Vocabulary, is_masked: bool
) -> Json:
    """`tokens` are the row's, so what they do not train is not shown as trained."""
    logprobs, ids, scores = turn.sampled_logprobs(), turn.sampled_ids(), rollout.scores.get(turn.id)
    states = np.where(np.isnan(logprobs) | is_masked, MASKED, ELSEWHERE)
    states[:kept][~np.isnan(tokens.logprobs[turn.start : turn.start + kept])] = TRAINS
    states[kept:] = DROPPED
    return describe_turn(turn, kept) | {
        "id": f"{turn.id:x}",
        "worker": turn.worker,
        "context": vocabulary.decode(unpack_ids(turn.context)),
        "ids": ids,
        "pieces": _pieces(ids, vocabulary),
        "logprobs": _rounded(logprobs),
        "teacher": _rounded(np.frombuffer(scores.logprobs, "<f4")) if scores else [],
        "states": "".join(states.tolist()),
        "spans": [(version_label(span), span.end) for span in turn.spans],
    }


def _pieces(ids: Sequence[int], vocabulary: Vocabulary) -> list[str]:
    """A character that spans tokens shows in the last of them."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return [decoder.decode(vocabulary.piece(token)) for token in ids]


def text_between(packed: bytes, start: int, end: int, vocabulary: Vocabulary) -> str:
    return vocabulary.decode(unpack_ids(packed[max(start, 0) * ID_BYTES : end * ID_BYTES]))
