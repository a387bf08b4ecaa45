"""A trajectory row in the shape that each trainer ingests."""

import base64
from typing import Any

from radix.versions import DEFAULT
from slime_router.errors import RouterError
from slime_router.store.rows import Row

# slime has no names for these two. They are exported only when asked for.
SLIME_STATUS = {"trimmed": "truncated", "abandoned": "aborted"}


class Shaper:
    """The response is everything from the first sampled token; in a per-turn row, from that turn's first."""

    def __init__(self, per_turn: bool = False, experts_top_k: int | None = None) -> None:
        self._per_turn, self._top_k = per_turn, experts_top_k
        self._groups: dict[str, int] = {}
        self._rollout, self._rollouts, self._rows = "", -1, -1

    def _first(self, row: Row) -> int:
        return int(row["turns"][-1 if self._per_turn else 0]["start"])

    def _experts(self, row: Row) -> Any:
        if not row.get("routed_experts"):
            return None
        import numpy as np

        flat, rows = np.frombuffer(base64.b64decode(row["routed_experts"]), np.int32), len(row["tokens"]) - 1
        if not self._top_k or len(flat) % (rows * self._top_k):
            raise RouterError(
                f"workers do not say the experts' shape: give an --experts-top-k that divides {len(flat) // rows}"
            )
        return flat.reshape(rows, -1, self._top_k).copy()

    def slime(self, row: Row) -> Row:
        first, group = self._first(row), row["group_id"]
        # The rows of one rollout come together.
        self._rollouts += row["rollout_id"] != self._rollout
        self._rollout, self._rows = row["rollout_id"], self._rows + 1
        return {
            "index": self._rows,
            "rollout_id": self._rollouts,
            "group_index": self._groups.setdefault(group, len(self._groups)) if isinstance(group, str) else group,
            "session_id": row["session_id"],
            "prompt": row["prompt"],
            "response": row["response"],
            "tokens": row["tokens"],
            "response_length": len(row["tokens"]) - first,
            "loss_mask": row["loss_mask"][first:],
            "rollout_log_probs": row["rollout_logp"][first:],
            "weight_versions": [span["version"] for span in row["weight_versions"] if span["end"] > first],
            "reward": row["reward"],
            "status": SLIME_STATUS.get(row["status"], row["status"]),
            "metadata": row["metadata"] or {},
            "rollout_routed_experts": self._experts(row),
        }

    def verl(self, row: Row) -> Row:
        first, experts = self._first(row), self._experts(row)
        versions = [
            "0" if span["version"] == DEFAULT else span["version"]
            for span in row["weight_versions"]
            if span["end"] > first
        ]
        steps = [int(version) for version in versions if version.isdecimal()]
        return {
            "prompt_ids": row["tokens"][:first],
            "response_ids": row["tokens"][first:],
            "response_mask": row["loss_mask"][first:],
            "response_logprobs": row["rollout_logp"][first:],
            "reward_score": row["reward"],
            "num_turns": len(row["turns"]),
            "routed_experts": None if experts is None else experts.tolist(),
            "metrics": {},
            "extra_fields": {"min_global_steps": min(steps, default=None), "max_global_steps": max(steps, default=None)}
            | {name: row[name] for name in ("rollout_id", "session_id", "group_id", "metadata")},
        }

    def trl(self, row: Row) -> Row:
        first = self._first(row)
        return {
            "prompt_ids": row["tokens"][:first],
            "completion_ids": row["tokens"][first:],
            "logprobs": row["rollout_logp"][first:],
            "env_mask": row["loss_mask"][first:],
        } | {name: row[name] for name in TRL_EXTRAS}


TRL_EXTRAS = ("reward", "rollout_id", "group_id")
TRL_COLUMNS = ("prompt_ids", "completion_ids", "logprobs", "env_mask", *TRL_EXTRAS)
