"""What the router counts."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Summary

GROUP_RESULTS = ("taken", "uninformative", "stale", "failed", "incomplete", "late", "lost", "filtered")

# Every counter, with its help text and, where it is split by cause, the causes.
COUNTERS: dict[str, tuple[str, tuple[str, ...]]] = {
    "requests": ("Generations asked for.", ()),
    "request_hits": ("Generations whose prompt reused cached ids.", ()),
    "prompt_tokens": ("Tokens in prompts.", ()),
    "reused_tokens": ("Prompt tokens that came from the cache.", ()),
    "sampled_tokens": ("Tokens sampled in recorded turns.", ()),
    "tokens_in_version_ranges": ("Sampled tokens whose weight version is known only as a range.", ()),
    "tokens_on_old_kv": ("Sampled tokens that may have read the KV of other weights.", ()),
    "turns": ("Turns recorded.", ()),
    "rollouts": ("Rollouts begun.", ()),
    "trajectories": ("Trajectories begun.", ()),
    "worker_prompt_tokens": ("Prompt tokens of the turns whose worker said how many it had cached.", ()),
    "worker_cached_tokens": ("Those of them that it had.", ()),
    "admission_waits": ("Attempts that waited in the router for room in a KV cache.", ()),
    "admission_wait_ms": ("The time that they waited.", ()),
    "aborts": ("Attempts that a worker aborted.", ()),
    "resumes": ("Generations continued from their partial output.", ()),
    "restarts": ("Generations begun again after an abort.", ()),
    "aborts_returned": ("Aborts passed on to the client.", ()),
    "worker_failures": ("Attempts lost to a broken connection, a garbled reply, a full queue or stale weights.", ()),
    "disconnects": ("Generations whose client left.", ()),
    "text_mismatches": ("Replies whose text is not the spelling of their ids.", ()),
    "fields_ignored": ("Unknown fields and providers' own tools that were left out of chat requests.", ()),
    "turns_after_reward": ("Turns that went on from a finished rollout, and so began a new one.", ()),
    "tokens_masked": (
        "Sampled tokens that are recorded but cannot be trained.",
        (
            "missing_logprob",
            "misaligned_logprobs",
            "nonfinite_logprob",
            "impossible_logprob",
            "impossible_token",
            "nan_stop",
            "unknown_context",
            "unknown_version",
            "refused_by_teacher",
            "grammar",
            "greedy",
            "other_model",
        ),
    ),
    "tokens_left_out": (
        "Sampled tokens that a later prompt did not take up, or that were generated and not kept.",
        (
            "hidden_tail",
            "trimmed",
            "restarted",
            "gave_up",
            "placeholder",
            "session_deleted",
            "episode_ended",
            "not_stored",
        ),
    ),
    "unrecorded": (
        "Generations that were answered but not recorded.",
        ("scoring", "unknown_context", "no_prompt_ids", "no_tokens", "passed_through"),
    ),
    "forks": (
        "Prompts that left the recorded history.",
        (
            "trimmed",
            "edited",
            "reply_dropped",
            "retokenized",
            "reasoning_dropped",
            "history_rewritten",
            "message_changed",
        ),
    ),
    "evicted": ("What left memory because the cache was full.", ("rollouts", "turns")),
    "dropped_from_disk": (
        "Rollouts that left the store because it was full. The undelivered ones were all unfinished.",
        ("delivered", "failed", "evaluation", "undelivered"),
    ),
    "refused_for_room": (
        "Requests that got a 507, since the store is full of rollouts that a reader has not passed.",
        (),
    ),
    "refused_for_load": ("Requests that got a 429, since too many were in flight.", ()),
    "outcomes": ("Episodes that have ended, in whatever way.", ("rewarded", "timeout", "overflow", "failed")),
    "groups_read": ("Groups that a trainer has taken, or has skipped.", GROUP_RESULTS),
    "group_rollouts": ("Their rewarded rollouts.", GROUP_RESULTS),
    "group_tokens": ("The tokens that those sampled.", GROUP_RESULTS),
    "identical_groups": ("Those of the groups in which every rollout sampled the same tokens.", ()),
    "episodes_ended": ("Rollouts that the router ended.", ("timeout", "cancelled")),
}


MAX_PARTS = 64
FROZEN_COUNTERS = ("requests", "prompt_tokens", "cached_tokens", "sampled_tokens")


class Stats(dict[str, Counter]):
    """One shard's counters, by name: `stats["turns"].inc()`, or `stats["forks"].labels("edited").inc()`."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        common: dict[str, Any] = {"namespace": "slime_router", "registry": self.registry}
        for name, (description, causes) in COUNTERS.items():
            self[name] = Counter(name, description, ["cause"] if causes else [], **common)
            for cause in causes:
                self[name].labels(cause)  # So that it is listed while it is 0.
        for name in FROZEN_COUNTERS:
            self[f"frozen_{name}"] = Counter(f"frozen_{name}", "By frozen model.", ["model"], **common)
        self._rewards = Summary("reward", "Rewards that train, and their parts.", ["part"], **common)
        self._parts = {""}  # The whole reward has no name.

    def note_reward(self, value: float, parts: dict[str, float]) -> None:
        for name, part in (parts | {"": value}).items():
            if name in self._parts or len(self._parts) <= MAX_PARTS:
                self._parts.add(name)
                self._rewards.labels(name).observe(part)

    def value(self, name: str, label: str = "") -> int:
        return int(_values(self[name], "_total").get(label, 0))

    def report(self) -> dict[str, Any]:
        sums, counts = _values(self._rewards, "_sum"), _values(self._rewards, "_count")
        report: dict[str, Any] = {"rewards": {part: {"sum": sums[part], "count": int(counts[part])} for part in sums}}
        for name, (_, causes) in COUNTERS.items():
            by_cause = {cause: int(value) for cause, value in _values(self[name], "_total").items()}
            report[name] = by_cause if causes else by_cause[""]
        return report


def _values(metric: Counter | Summary, suffix: str) -> dict[str, float]:
    """The samples of a metric that has at most one label, by that label's value."""
    samples = (sample for family in metric.collect() for sample in family.samples if sample.name.endswith(suffix))
    return {"".join(sample.labels.values()): sample.value for sample in samples}


def with_ratios(report: dict[str, Any]) -> dict[str, Any]:
    def ratio(part: str, whole: str) -> float:
        return float(report[part] / max(report[whole], 1))

    return {
        "hit_rate": {"requests": ratio("request_hits", "requests"), "tokens": ratio("reused_tokens", "prompt_tokens")},
        "trajectories_per_rollout": ratio("trajectories", "rollouts"),
        "worker_cached_share": ratio("worker_cached_tokens", "worker_prompt_tokens"),
        "mean_admission_wait_seconds": ratio("admission_wait_ms", "admission_waits") / 1000,
        **report,
    }
