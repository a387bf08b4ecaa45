"""Every change to a rollout is a record: it is committed to the store, and then `apply` makes it.

The same function rebuilds a rollout from its stored records, so memory and the store cannot disagree. Records are
stored as MessagePack. A field may be added, with a default, but its stored name never changes.
"""

from msgspec import Struct, field
from msgspec.structs import replace

from radix.turn import PromptText, Turn
from slime_router.rollouts.model import Ending, Reward, Rollout, Setback, Setup, State, TurnScores, name_of


class SetupRecord(Struct, tag="setup", gc=False, omit_defaults=True):
    setup: Setup
    deadline: float | None = None


class TurnRecord(Struct, tag="turn", gc=False, omit_defaults=True):
    turn: Turn
    prompt_text: PromptText | None = field(default=None, name="wording")
    setup: Setup | None = None  # Only in format 2, with the first turn of a session's later rollout.


class RewardRecord(Struct, tag="reward", gc=False, omit_defaults=True):
    turn: int
    reward: Reward
    finishes: bool = True
    ending: Ending | None = None  # If it is not just what the reward says.
    awaits_teacher: bool = False


class ScoresRecord(Struct, tag="scores", gc=False, omit_defaults=True):
    turn: int
    scores: TurnScores
    are_last: bool = False  # That its finished rollout waited for.


class FlagRecord(Struct, tag="flag", gc=False):
    """What became known of a turn after it was stored."""

    turn: int
    flag: str


class SetbackRecord(Struct, tag="setback", gc=False):
    setback: Setback


class SuspensionRecord(Struct, tag="suspension", gc=False):
    suspended: bool
    at: float


class DeliveryRecord(Struct, tag="delivery", gc=False):
    """A trainer has shown that it has the rollout. The store keeps this as the rollout's state alone."""


Record = (
    SetupRecord
    | TurnRecord
    | RewardRecord
    | ScoresRecord
    | FlagRecord
    | SetbackRecord
    | SuspensionRecord
    | DeliveryRecord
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
                rollout.setback = ""
        case SetupRecord(setup, deadline):
            rollout.setup, rollout.deadline = setup, deadline
        case RewardRecord():
            _apply_reward(rollout, record, stamp)
        case FlagRecord(turn_id, flag):
            turn = rollout.turns[turn_id]
            rollout.turns[turn_id] = replace(turn, flags=tuple(dict.fromkeys((*turn.flags, flag))))
        case ScoresRecord(turn_id, scores, are_last):
            rollout.scores[turn_id] = scores
            if are_last:
                rollout.state = State.AWAITING_TRAINER
        case SetbackRecord(setback):
            rollout.setback = setback
        case SuspensionRecord(suspended, at):
            if rollout.suspended_at is not None and rollout.deadline is not None:
                rollout.deadline += at - rollout.suspended_at
            rollout.suspended_at = at if suspended else None
        case DeliveryRecord():
            if rollout.is_ready:
                rollout.state = State.DELIVERED
    rollout.changed = max(rollout.changed, stamp)


def _apply_reward(rollout: Rollout, record: RewardRecord, stamp: int) -> None:
    reward = record.reward
    joins_a_group = name_of(reward.group_id) != name_of(rollout.labels.group_id)
    ends_it_anew = reward.failed or record.ending is not None
    earlier = {} if ends_it_anew and not rollout.finished else rollout.rewards
    # A new dict, so that a copy of the rollout keeps its own. The latest reward comes last.
    rollout.rewards = {key: one for key, one in earlier.items() if key != record.turn} | {record.turn: reward}
    if not record.finishes and not rollout.finished:
        return
    rollout.finished = rollout.finished or stamp
    rollout.deadline = rollout.suspended_at = None
    if rollout.ending in (None, "rewarded"):
        rollout.ending = record.ending or ("failed" if rollout.failed else "rewarded")
    if rollout.failed:
        rollout.state = State.FAILED
    elif record.awaits_teacher or rollout.state is State.AWAITING_TEACHER:
        rollout.state = State.AWAITING_TEACHER
    elif rollout.state is not State.DELIVERED or joins_a_group:
        rollout.state = State.AWAITING_TRAINER


def with_teachers_part(rollout: Rollout, record: Record) -> Record:
    """A record that says whether the rollout waits for its teacher, since a turn may be added before it is applied."""
    if isinstance(record, RewardRecord) and rollout.unscored and not (rollout.finished or record.reward.failed):
        return replace(record, awaits_teacher=record.finishes)
    if isinstance(record, ScoresRecord) and rollout.state is State.AWAITING_TEACHER:
        return replace(record, are_last=rollout.unscored <= {record.turn})
    return record


def after(rollout: Rollout, record: Record, stamp: int) -> Rollout:
    """What a rollout will be, once a record that leaves its turns alone has been applied."""
    changed = replace(rollout, scores=dict(rollout.scores))
    apply(changed, record, stamp)
    return changed
