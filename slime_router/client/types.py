"""What the clients take and give. All are plain dicts."""

from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict

Json = dict[str, Any]
# For a failure that is the policy's. `"lowest"` is 0 or its group's lowest reward, whichever is lower. None is no row.
PolicyReward = float | Literal["lowest"] | None


class Settings(TypedDict, total=False):
    """The fields that `PUT /sessions/{id}` and `PUT /groups/{id}` share."""

    owner_key: str
    metadata: Any
    sampling_params: Mapping[str, Any]
    history: Literal["template", "append"]
    train: bool
    timeout: float
    timeout_reward: float
    max_length: int
    max_response_length: int
    templated_prompt: bool
    adapter: str
    chat_template_kwargs: Mapping[str, Any]
    return_routed_experts: bool
    return_sampling_mask: bool
    top_logprobs_num: int
    train_model: str
    train_constrained: bool
    teacher: str
    teacher_top_k: int


class Setup(Settings, total=False):
    group_id: str | int | None


class VersionSpan(TypedDict):
    version: str
    start: int
    end: int
    through: NotRequired[str]
    kv_version: NotRequired[str]
    epoch: NotRequired[int]


class Turn(TypedDict):
    start: int
    end: int
    finish_reason: str
    sampling_params: Json
    logprobs_mode: str
    model: str | None
    agent: str | None
    time: float
    flags: list[str]
    adapter: NotRequired[str]
    adapter_load: NotRequired[int]
    images: NotRequired[list[str]]


class Row(TypedDict):
    id: str
    rollout_id: str
    session_id: str | None
    group_id: str | int | None
    tokens: list[int]
    loss_mask: list[int]
    rollout_logp: list[float]
    weight_versions: list[VersionSpan]
    turns: list[Turn]
    status: Literal["completed", "truncated", "aborted", "trimmed", "abandoned"]
    outcome: Literal["rewarded", "timeout", "overflow", "failed"] | None
    reward: float | None
    parts: dict[str, float] | None
    metadata: Any
    advantage: NotRequired[float]  # In a group.
    model_layers: NotRequired[Json]  # If a tree batch needs more than its plain mask.
    # With a teacher. They are empty while it has not scored all of the row.
    teacher_logp: NotRequired[list[float]]
    teacher_top_ids: NotRequired[list[list[int]]]
    teacher_top_logp: NotRequired[list[list[float]]]
    # Each of these is there if the query asks for it.
    routed_experts: NotRequired[str | None]
    top_p_token_ids: NotRequired[list[int]]
    top_p_token_offsets: NotRequired[list[int]]
    top_ids: NotRequired[list[list[int]] | None]
    top_logp: NotRequired[list[list[float]] | None]
    prompt: NotRequired[str]
    response: NotRequired[str]
    shared: NotRequired[Json | None]
    mask_start: NotRequired[int]


class RowPage(TypedDict):
    trajectories: list[Row]
    next_cursor: str | None
    skipped: dict[str, int]
    more: NotRequired[bool]  # With `finished=True`.


class Group(TypedDict):
    group_id: str | int
    failed: int  # Members without a row.
    trajectories: list[Row]


class GroupPage(TypedDict):
    groups: list[Group]
    next_cursor: str | None
    more: bool
    skipped: dict[str, int]
