"""What a trainer may say of a session, alone or for a whole group. Clients and router share these types."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta

from slime_router.core.config import History

LARGEST_REWARD = 1e100  # Sums of squares of larger ones would overflow.
LONGEST_TIMEOUT = 1e9
MAX_TOP_LOGPROBS = 1024
MAX_GROUP_SIZE = 10_000  # A group that is only named takes no more members than this either.

RewardValue = Annotated[float, Meta(ge=-LARGEST_REWARD, le=LARGEST_REWARD)]
OwnerKey = Annotated[str, Meta(pattern=r"\S", max_length=1024)]
GroupName = str | Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
# For a failure that is the policy's. `"lowest"` is 0 or its group's lowest reward, whichever is lower. None is no row.
PolicyReward = float | Literal["lowest"] | None


class SessionSettings(TypedDict, total=False):
    """The fields that `PUT /sessions/{id}` and `PUT /groups/{id}` share."""

    owner_key: OwnerKey
    metadata: Any
    sampling_params: Mapping[str, Any]
    history: History
    train: bool
    timeout: Annotated[float, Meta(gt=0, le=LONGEST_TIMEOUT)]
    timeout_reward: RewardValue
    max_length: Annotated[int, Meta(ge=2, le=2**31)]
    max_response_length: Annotated[int, Meta(ge=1, le=2**31)]
    templated_prompt: bool
    adapter: str
    chat_template_kwargs: Mapping[str, Any]
    return_routed_experts: bool
    return_sampling_mask: bool
    top_logprobs_num: TopLogprobs
    train_model: str
    train_constrained: bool
    teacher: str
    teacher_top_k: TopLogprobs


class SessionSetup(SessionSettings, total=False):
    group_id: GroupName | None


class GroupSetup(SessionSetup):
    size: Annotated[int, Meta(ge=1, le=MAX_GROUP_SIZE)]
    spare: NotRequired[Annotated[int, Meta(ge=0, le=MAX_GROUP_SIZE)]]
