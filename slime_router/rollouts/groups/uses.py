"""Keeping apart the uses of a name, for groups that are only named."""

from typing import Literal

from radix.clock import origin, seconds
from slime_router.rollouts.groups.group import Group, GroupState, Member

Use = Literal["same", "earlier", "later"]


def use_of(newcomer: Member, group: Group, previous: Group | None) -> Use:
    """Whether a rollout that names a group belongs to this use of the name. `previous` is the use before this one.

    Under the same weights only the order of opening keeps uses apart.
    """
    if len(group.members) in group.may_end_at and _may_follow(newcomer, group):
        return "later"
    if _may_all_be_second_tries(group) and any(_is_second_try(member, newcomer) for member in group.members.values()):
        return "later"
    members = list(group.members.values()) if _may_differ(newcomer, group) else []
    earlier = [member for member in members if member.rollout < newcomer.rollout]
    later = [member for member in members if member.rollout > newcomer.rollout]
    if _are_apart(earlier, newcomer, previous):
        return "later"
    if any(_are_apart([newcomer], member, previous) for member in later):
        return "earlier"
    return "same"


def _may_follow(newcomer: Member, group: Group) -> bool:
    """False only if it was started together with the group's members."""
    has_outlived = any(member.ended_before_start_of(newcomer) for member in group.members.values())
    is_latest = all(member.rollout < newcomer.rollout for member in group.members.values())
    return has_outlived or (is_latest and _may_differ(newcomer, group))


def _may_all_be_second_tries(group: Group) -> bool:
    return all(member.may_be_second_try for member in group.members.values())


def _is_second_try(member: Member, other: Member) -> bool:
    """Whether the opening of `other` shows that `member` was a second try, and not the start of a new use."""
    if not member.may_be_second_try:
        return False
    if not other.follows:  # The trainer takes new ids for each use.
        return True
    # It uses its ids again, and has gone back to this one, or to one that it opened before this one last time.
    has_started_over = other.session == member.session or other.follows < member.follows
    return has_started_over and member.ended_before_start_of(other)


def comes_too_late(newcomer: Member, group: Group) -> bool:
    """Whether it is a second try for a use before this one."""
    return newcomer.may_be_second_try and any(_is_second_try(newcomer, member) for member in group.members.values())


def possible_ends(before: Group, newcomer: Member) -> frozenset[int]:
    """For the group that a newcomer begins: `may_end_at`, should it belong with those before it after all."""
    members = before.members.values()
    # Sessions can time out while the rest of their group is still to be opened.
    may_have_been_held_up = all(member.opened and member.result == "failed" for member in members)
    if all(_was_outlived(member, newcomer) for member in members) and not may_have_been_held_up:
        return frozenset()
    # How many of them count towards the newcomer's use. Second tries for an earlier one do not.
    counts = range(len(members) + 1) if _may_all_be_second_tries(before) else [len(members)]
    ends = before.size, *before.may_end_at
    return frozenset(end - count for end in ends for count in counts if end > count)


def _was_outlived(earlier: Member, later: Member) -> bool:
    """It finished, and then the weights moved."""
    has_moved = later.began_under is not None and earlier.ended_under != later.began_under.version
    return earlier.ended_before_start_of(later) and has_moved


def _may_differ(newcomer: Member, group: Group) -> bool:
    """Whoever is like the last to join is like the rest, which spares a look at each of them."""
    last = next(reversed(group.members.values()), None)
    return last is not None and _weights_of(last) != _weights_of(newcomer)


def _weights_of(member: Member) -> tuple[str, int] | None:
    """Without the time at which the epoch began, since each shard has its own."""
    return (member.began_under.version, member.began_under.epoch) if member.began_under else None


def _are_apart(earlier: list[Member], later: Member, previous: Group | None) -> bool:
    weights = later.began_under
    if weights is None:
        return False
    if any(_is_of_an_earlier_epoch(member, later) for member in earlier):
        return True
    older = [member for member in earlier if member.began_under and member.began_under.version != weights.version]
    if not older:
        return False
    # A trainer starts a group for one version. So these were either left over from the use before, ...
    if previous is not None and all(not previous.closed or member.rollout < previous.closed for member in older):
        return True
    # ... or they finished, and then the weights moved.
    outlived = [_was_outlived(member, later) for member in earlier]
    if later.opened and previous is None:
        # A trainer with few sandboxes opens a group bit by bit. Had it begun another, `straddles` will show that.
        return all(outlived)
    return any(outlived)


def _is_of_an_earlier_epoch(earlier: Member, later: Member) -> bool:
    if earlier.began_under is None or later.began_under is None:
        return False
    if origin(earlier.rollout) == origin(later.rollout):
        return earlier.began_under.epoch != later.began_under.epoch
    differs = earlier.began_under.epoch != later.began_under.epoch
    return differs and seconds(earlier.rollout) < later.began_under.epoch_began


def straddles(full: Group, newcomer: Member) -> bool:
    """Whether a full group's last members may belong with a rollout that found no room in it, not with its first."""
    if full.state is not GroupState.OPEN or full.sessions or newcomer.began_under is None:
        return False
    versions = {member.began_under.version for member in full.members.values() if member.began_under}
    return len(versions) > 1 and newcomer.began_under.version in versions
