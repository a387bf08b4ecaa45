"""Every change to a rollout is a record: it is committed to the store, and then `apply` makes it.

The same function rebuilds a rollout from its stored records, so memory and the store cannot disagree. Records are
stored as MessagePack. A field may be added, with a default, but its stored name never changes.
"""

from msgspec import Struct, field
from msgspec.structs import replace

from radix.turn import PromptText, Turn
from slime_router.rollouts.model import AS_OPENED, LastError, Reward, Rollout, Setup, State, TurnScores


class SetupRecord(Struct, tag="setup", gc=False, omit_defaults=True):
    setup: Setup
    deadline: float | None = None
    opened_under: tuple[str, int] | None = None


class TurnRecord(Struct, tag="turn", gc=False, omit_defaults=True):
    turn: Turn
    prompt_text: PromptText | None = field(default=None, name="wording")
    setup: Setup | None = None  # Only in format 2, with the first turn of a session's later rollout.


class RewardRecord(Struct, tag="reward", gc=False, omit_defaults=True):
    turn: int
    reward: Reward
    finishes: bool = True
    ending: State | None = None  # If it is not just what the reward says.
    delivered: bool = False


class ScoresRecord(Struct, tag="scores", gc=False, omit_defaults=True):
    turn: int
    scores: TurnScores


class FlagRecord(Struct, tag="flag", gc=False):
    """What became known of a turn after it was stored."""

    turn: int
    flag: str


class ErrorRecord(Struct, tag="setback", gc=False):
    error: LastError = field(name="setback")


class SuspensionRecord(Struct, tag="suspension", gc=False):
    suspended: bool
    at: float


class DeliveryRecord(Struct, tag="delivery", gc=False):
    """A reward was sent again, to say that the trainer has the rollout's tokens."""


class ReplacementRecord(Struct, tag="replacement", gc=False):
    """The session has begun another rollout."""


Record = (
    SetupRecord
    | TurnRecord
    | RewardRecord
    | ScoresRecord
    | FlagRecord
    | ErrorRecord
    | SuspensionRecord
    | DeliveryRecord
    | ReplacementRecord
)


def apply(rollout: Rollout, record: Record, stamp: int) -> None:
    """Raises `KeyError` if the record refers to a turn that is missing."""
    match record:
        case TurnRecord(turn, _, setup):
            if turn.parent and turn.parent not in rollout.turns:
                raise KeyError(turn.parent)
            rollout.turns[turn.id] = turn if turn.source else turn.linked(rollout.turns)
            rollout.setup = setup or rollout.setup
            if not rollout.finished:
                rollout.last_error = ""
        case SetupRecord(setup, deadline, opened_under):
            rollout.setup, rollout.deadline, rollout.opened_under = setup, deadline, opened_under
        case RewardRecord():
            _apply_reward(rollout, record, stamp)
        case FlagRecord(turn_id, flag):
            turn = rollout.turns[turn_id]
            rollout.turns[turn_id] = replace(turn, flags=tuple(dict.fromkeys((*turn.flags, flag))))
        case ScoresRecord(turn_id, scores):
            rollout.scores[turn_id] = scores
        case ErrorRecord(last_error):
            rollout.last_error = last_error
        case SuspensionRecord(suspended, at):
            if rollout.suspended_at is not None and rollout.deadline is not None:
                rollout.deadline += at - rollout.suspended_at
            rollout.suspended_at = at if suspended else None
        case DeliveryRecord():
            rollout.delivered = True
        case ReplacementRecord():
            rollout.replaced = True
    rollout.changed = max(rollout.changed, stamp)


def _apply_reward(rollout: Rollout, record: RewardRecord, stamp: int) -> None:
    reward = record.reward
    if reward.metadata == AS_OPENED:
        reward = replace(reward, metadata=rollout.setup.metadata)
    rollout.last_reward = reward
    rollout.delivered |= record.delivered
    # An episode that fails or times out loses the rewards that its turns have had so far.
    is_cut_short = not rollout.finished and (reward.failed or record.ending is not None)
    earlier = {} if is_cut_short else rollout.rewards
    # A new dict, so that a copy of the rollout keeps its own.
    rollout.rewards = {turn: one for turn, one in earlier.items() if turn != record.turn}
    if not reward.failed:
        rollout.rewards[record.turn] = reward
    if not record.finishes and not rollout.finished:
        return
    rollout.finished = rollout.finished or stamp
    rollout.deadline = rollout.suspended_at = None
    if not rollout.is_cut_off:
        rollout.state = record.ending or (State.REWARDED if rollout.rewards else State.FAILED)


def after(rollout: Rollout, record: Record, stamp: int) -> Rollout:
    """What a rollout will be, once a record that leaves its turns alone has been applied."""
    changed = replace(rollout, scores=dict(rollout.scores))
    apply(changed, record, stamp)
    return changed
