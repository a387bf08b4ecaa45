"""The rows and pages that the router hands out. All are plain dicts. Parquet's columns are made from these types."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from slime_router.core.sampling import Json

# In Parquet an int has 32 bits and a float 64, unless its type says otherwise.
Int8 = Annotated[int, "int8"]
Int64 = Annotated[int, "int64"]
Float32 = Annotated[float, "float32"]
Status = Literal["completed", "truncated", "aborted", "trimmed", "abandoned"]
Outcome = Literal["rewarded", "timeout", "overflow", "failed"]
TREE_LISTS = ("turns", "weight_versions")  # With `layout=tree`, a row shares the start of these, as of its tokens.


class ModelLayers(TypedDict):
    types: list[str]
    window: Int64 | None


class RowSpan(TypedDict):
    """A field that JSON leaves out is null in Parquet."""

    version: str
    start: int
    end: int
    through: NotRequired[str | None]
    kv_version: NotRequired[str | None]
    epoch: NotRequired[int | None]


class RowTurn(TypedDict):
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
    loss_mask: list[Int8]
    rollout_logp: list[float]
    weight_versions: list[RowSpan]
    turns: list[RowTurn]
    status: Status
    outcome: Outcome | None
    reward: float | None
    parts: dict[str, float] | None
    metadata: Any
    advantage: NotRequired[float]  # In a group.
    model_layers: NotRequired[ModelLayers]  # If a tree batch needs more than its plain mask.
    # With a teacher. They are empty while it has not scored all of the row.
    teacher_logp: NotRequired[list[Float32]]
    teacher_top_ids: NotRequired[list[list[int]]]
    teacher_top_logp: NotRequired[list[list[Float32]]]
    # Each of these is there if the query asks for it.
    routed_experts: NotRequired[str | None]
    top_p_token_ids: NotRequired[list[int]]
    top_p_token_offsets: NotRequired[list[Int64]]
    top_ids: NotRequired[list[list[int]] | None]
    top_logp: NotRequired[list[list[Float32]] | None]
    prompt: NotRequired[str]
    response: NotRequired[str]
    messages: NotRequired[list[Json]]  # Only a chat's row has these two.
    tools: NotRequired[list[Json]]
    shared: NotRequired[Json | None]
    mask_start: NotRequired[int]


class RowPage(TypedDict):
    trajectories: list[Row]
    next_cursor: str | None
    skipped: dict[str, int]
    more: NotRequired[bool]  # With `finished=True`, as is the next.
    ended: NotRequired[bool]


class Group(TypedDict):
    group_id: str | int
    failed: int  # Members without a row.
    trajectories: list[Row]


class GroupPage(TypedDict):
    groups: list[Group]
    next_cursor: str | None
    more: bool
    ended: bool  # Every runner has played all its tasks, and nothing is left to read.
    skipped: dict[str, int]
