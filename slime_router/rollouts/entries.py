"""Which changes to a rollout go into the log, and what their entries say."""

from msgspec.structs import replace

from slime_router.rollouts.model import Rollout, State, name_of
from slime_router.rollouts.store.log import Details, Entry, Result


def entry_for(before: Rollout, after: Rollout, stamp: int, replaces: int = 0) -> Entry | None:
    """`replaces` is as in `Details`."""
    entry = _describing(after, stamp)
    concerns_readers = after.finished or entry.group is not None
    if replaces or (concerns_readers and entry != _describing(before, stamp)):
        return replace(entry, details=replace(entry.details, replaces=replaces))
    return None


def _describing(rollout: Rollout, stamp: int) -> Entry:
    labels, setup = rollout.labels, rollout.setup
    name = name_of(labels.group_id)
    is_as_opened = (name, labels.train) == (name_of(setup.group_id), setup.train)
    result = result_of(rollout)
    details = Details(
        session=rollout.session,
        owner=setup.owner,
        group_id=labels.group_id,
        declared=setup.declared if is_as_opened else None,
        result=result,
        reward=min(one.value for one in rollout.rewards.values()) if result == "rewarded" else None,
        awaits_teacher=rollout.awaits_teacher,
        is_delivered=rollout.delivered,
        ended_by_router=rollout.state in (State.TIMEOUT, State.CANCELLED),
    )
    return Entry(stamp, rollout.id, "changed", name, labels.train, details)


def result_of(rollout: Rollout) -> Result:
    """A reward without a turn gives no row, so to a group it is a failure."""
    if not rollout.finished:
        return "running"
    return "rewarded" if rollout.turns and not rollout.failed else "failed"
