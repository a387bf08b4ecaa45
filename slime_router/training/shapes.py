"""A trajectory row in the shape that each trainer ingests."""

import itertools
import re
from typing import Any

import numpy as np

from slime_router.core.errors import RouterError
from slime_router.core.reply import MINUS_INFINITY
from slime_router.core.sampling import Json
from slime_router.core.versions import DEFAULT
from slime_router.training.whole_rows import require_trainable

# slime has no names for these two. They are exported only when asked for.
SLIME_STATUS = {"trimmed": "truncated", "abandoned": "aborted"}
BY_POSITION = ("top_p_token_offsets", "top_ids", "top_logp")


class Shaper:
    """The response is everything from the first sampled token; in a per-turn row, from that turn's first."""

    def __init__(self, per_turn: bool = False, experts_top_k: int | None = None, *, needs_masks: bool = True) -> None:
        self._needs_masks = needs_masks
        self._per_turn = per_turn
        self._top_k = experts_top_k
        self._rollout_numbers: dict[str, int] = {}
        self._sample_numbers = itertools.count()

    def _first(self, row: Json) -> int:
        return int(row["turns"][-1 if self._per_turn else 0]["start"])

    def _experts(self, row: Json) -> Any:
        given = row.get("routed_experts")
        if given is None:
            return None
        flat, rows = given.ravel(), len(row["tokens"]) - 1
        if not self._top_k or len(flat) % (rows * self._top_k):
            raise RouterError(
                f"workers do not say the experts' shape: give an --experts-top-k that divides {len(flat) // rows}"
            )
        return flat.reshape(rows, -1, self._top_k).astype(np.int32)

    def _versions(self, row: Json) -> list[str]:
        """The versions of the response, with both ends of a range."""
        spans = [span for span in row["weight_versions"] if span["end"] > self._first(row)]
        return [version for span in spans for version in (span["version"], span.get("through")) if version]

    def _metadata(self, row: Json) -> Json:
        metadata = row["metadata"]
        if metadata is None or isinstance(metadata, dict):
            return metadata or {}
        return {"value": metadata}  # slime needs an object.

    def _top_p(self, row: Json) -> Json:
        if row.get("top_p_token_ids"):
            ids, offsets = row["top_p_token_ids"], row["top_p_token_offsets"][self._first(row) :]
            return {"rollout_top_p_token_ids": ids, "rollout_top_p_token_offsets": offsets}
        if not any(turn["sampling_params"].get("top_p") not in (None, 1) for turn in row["turns"]):
            return {}
        if not any(row["loss_mask"]):
            empty = [0] * (len(row["tokens"]) - self._first(row) + 1)
            return {"rollout_top_p_token_ids": [], "rollout_top_p_token_offsets": empty}
        if self._needs_masks:
            raise RouterError(
                f"trajectory {row['id']} was sampled with a top_p below 1 and has no sampling masks, which slime then "
                "needs: record them with return_sampling_mask, or pass --allow-missing-masks if slime's top-p is 1"
            )
        return {}

    def _slime_top_k(self, row: Json) -> Json:
        """slime wants equally many for each token. Where nothing trains, the token itself is certain."""
        first, width = self._first(row), max(map(len, row.get("top_ids") or ()), default=0)
        if not width:
            return {}
        ids, logprobs = [], []
        for at in range(first, len(row["tokens"])):
            own = row["top_ids"][at] or [row["tokens"][at]]
            padding = [token for token in range(width + len(own)) if token not in own][: width - len(own)]
            ids.append(own + padding)
            logprobs.append((row["top_logp"][at] or [0.0]) + [MINUS_INFINITY] * len(padding))
        return {"rollout_topk_token_ids": ids, "rollout_topk_log_probs": logprobs}

    def _replay(self, row: Json) -> Json:
        """Over the response, for trainers that have no names of their own for these."""
        first = self._first(row)
        fields = {name: row[name] and row[name][first:] for name in BY_POSITION if name in row}
        if "top_p_token_ids" in row:
            fields["top_p_token_ids"] = row["top_p_token_ids"]
        return fields

    def _teachers(self, row: Json, names: dict[str, str]) -> Json:
        """Over the response, under the trainer's names for them."""
        return {theirs: row[ours][self._first(row) :] for ours, theirs in names.items() if row.get(ours)}

    def slime(self, row: Json, group_index: int | None) -> Json:
        if row["reward"] is None:
            raise RouterError(
                f"trajectory {row['id']} has no reward, which slime cannot load: reward it, or pass --rewarded"
            )
        require_trainable(row)
        first = self._first(row)
        return {
            "index": next(self._sample_numbers),
            "rollout_id": self._rollout_numbers.setdefault(row["rollout_id"], len(self._rollout_numbers)),
            "group_index": group_index,
            "session_id": row["session_id"],
            "prompt": row["prompt"],
            "response": row["response"],
            "tokens": row["tokens"],
            "response_length": len(row["tokens"]) - first,
            "loss_mask": row["loss_mask"][first:],
            "rollout_log_probs": row["rollout_logp"][first:],
            "weight_versions": self._versions(row),
            "reward": row["reward"],
            "status": SLIME_STATUS.get(row["status"], row["status"]),
            "metadata": self._metadata(row),
            "rollout_routed_experts": self._experts(row),
            **self._top_p(row),
            **self._slime_top_k(row),
            **self._teachers(row, {"teacher_logp": "teacher_log_probs"}),
        }

    def verl_as_json(self, row: Json) -> Json:
        output = self.verl(row)
        if output["routed_experts"] is not None or row["turns"][-1].get("images"):
            raise RouterError("JSON cannot hold routed experts or images as verl needs them: end --out in .pt")
        return output

    def verl(self, row: Json) -> Json:
        require_trainable(row)
        first = self._first(row)
        steps = list(map(_step_in, self._versions(row)))
        return {
            "prompt_ids": row["tokens"][:first],
            "response_ids": row["tokens"][first:],
            "response_mask": row["loss_mask"][first:],
            "response_logprobs": row["rollout_logp"][first:],
            "reward_score": row["reward"],
            "num_turns": len(row["turns"]),
            "routed_experts": self._experts(row),
            "metrics": {},
            "extra_fields": {"min_global_steps": min(steps, default=0), "max_global_steps": max(steps, default=0)}
            | {"reward_extra_info": {}}
            | {
                name: row[name]
                for name in ("rollout_id", "session_id", "group_id", "metadata", "outcome", "parts", "advantage")
                if name in row
            }
            | {name: value for name, value in self._replay(row).items() if value is not None}
            | _verl_teacher(row),
        }

    def trl(self, row: Json) -> Json:
        require_trainable(row)
        first = self._first(row)
        return {
            "prompt_ids": row["tokens"][:first],
            "completion_ids": row["tokens"][first:],
            "logprobs": row["rollout_logp"][first:],
            "env_mask": row["loss_mask"][first:],
            **self._replay(row),
            **self._teachers(row, TRL_TEACHER),
        } | {name: row[name] for name in (*TRL_EXTRAS, "advantage") if name in row}


def _verl_teacher(row: Json) -> Json:
    """Over the whole sequence, and entry `i` is about token `i + 1`. Without a top-k it is that token's own."""
    if not row.get("teacher_logp"):
        return {}
    ids = row.get("teacher_top_ids") or [[token] for token in row["tokens"]]
    logprobs = row.get("teacher_top_logp") or [[value] for value in row["teacher_logp"]]
    width = max(1, *map(len, ids))
    return {
        "teacher_ids": [one or [0] * width for one in [*ids[1:], []]],
        "teacher_logprobs": [one or [0.0] * width for one in [*logprobs[1:], []]],
    }


def _step_in(version: str) -> int:
    """verl needs a number: the last in a version's name, as in `step-7`. The weights of the launch are step 0."""
    numbers = re.findall(r"[0-9]{1,18}", version.replace(DEFAULT, "0"))
    if not numbers:
        raise RouterError(f"verl needs each weight version as a step, and {version!r:.100} has no number in it")
    return int(numbers[-1])


TRL_TEACHER = {
    "teacher_logp": "teacher_logprobs",
    "teacher_top_ids": "teacher_topk_ids",
    "teacher_top_logp": "teacher_topk_logprobs",
}
TRL_EXTRAS = ("reward", "rollout_id", "group_id")
TRL_COLUMNS = ("prompt_ids", "completion_ids", "logprobs", "env_mask", *TRL_EXTRAS)
