"""Which changes to a rollout go into the log, and what their entries say."""

from typing import Literal

from slime_router.rollouts.model import Rollout, name_of
from slime_router.rollouts.store.log import Details, Entry
from slime_router.versions import Versions


def entry_for(before: Rollout, after: Rollout, stamp: int, versions: Versions, replaces: int = 0) -> Entry | None:
    """`replaces` is a running member of a group, whose session this change opens again."""
    labels, setup = after.labels, after.setup
    name = name_of(labels.group_id)
    has_finished = after.is_ready and not before.is_ready
    concerns_a_group = name is not None and _standing(after) != _standing(before)
    if not (has_finished or concerns_a_group or replaces):
        return None
    is_as_opened = (name, labels.train) == (name_of(setup.group_id), setup.train)
    first_span = next((span for turn in after.turns.values() for span in turn.spans), None)
    details = Details(result=_result(after), replaces=replaces)
    if name is not None:
        details = Details(
            session=after.session,
            group_id=labels.group_id,
            declared=setup.declared if is_as_opened else None,
            opened=is_as_opened,
            replaces=replaces,
            began_under=versions.weights(first_span.version, first_span.epoch) if first_span else versions.weights(),
            fleet_version=versions.current,
            result=_result(after),
        )
    return Entry(stamp, after.id, "finished" if has_finished else "changed", name, labels.train, details)


def _standing(rollout: Rollout) -> tuple[object, ...]:
    return name_of(rollout.labels.group_id), rollout.labels.train, _result(rollout)


def _result(rollout: Rollout) -> Literal["running", "rewarded", "failed"]:
    """A reward without a turn gives no row, so to a group it is a failure."""
    if not rollout.is_ready:
        return "running"
    return "rewarded" if rollout.turns and not rollout.failed else "failed"
