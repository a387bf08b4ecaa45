"""From a log to groups. A history is a line of words:

+a    session a is opened in the group      ^a   a begins, and will name the group only with its reward
a     a gets its reward                     xa   a is deleted while it runs
>a    a is moved to another group           !    the group is closed
-a    a fails, or times out                 ~    what follows is on a shard that saw the epoch begin a moment later
v2    the weights move to version 2         e2   they go back to version 2, in a new epoch
"""

import pytest

from radix.clock import Clock, seconds
from slime_router.rollouts.groups.grouper import take_in
from slime_router.rollouts.groups.table import GroupTable
from slime_router.rollouts.model import Declaration
from slime_router.rollouts.store import schema
from slime_router.rollouts.store.log import Details, Entry
from slime_router.rollouts.store.sqlite import SqliteFile
from slime_router.versions import Weights


def log_of(history, declared=None):
    clock, weights, running, entries = Clock(), Weights("1"), {}, []
    undeclared = set()  # They were opened after their session had ended.

    def log(session, kind, result, group="g", replaces=0):
        rollout, began_under, opened = running[session]
        declaration = None if rollout in undeclared else declared
        details = Details(session, group, declaration, opened, replaces, began_under, weights.version, result)
        entries.append(Entry(clock.next(), rollout, kind, group, True, details))

    for word in history.split():
        sign, name = word[0], word[1:]
        if sign in "+^":
            ended = {entry.rollout for entry in entries if entry.kind != "changed"}
            earlier = running.get(name, [0])[0]
            running[name] = clock.next(), weights, sign == "+"
            if earlier in ended:
                undeclared.add(running[name][0])
            if sign == "+":
                log(name, "changed", "running", replaces=0 if earlier in ended else earlier)
        elif sign == "v":
            weights = Weights(name, weights.epoch, weights.epoch_began)
        elif sign == "e" and name:
            weights = Weights(name, weights.epoch + 1, seconds(clock.next()))
        elif sign == "~":
            weights = Weights(weights.version, weights.epoch, weights.epoch_began + 0.001)
        elif sign == "x":
            entries.append(Entry(clock.next(), running[name][0], "dropped"))
        elif sign == "-":
            log(name, "finished", "failed")
        elif sign == ">":
            log(name, "changed", "rewarded", "another")
        elif sign == "!":
            entries.append(Entry(clock.next(), 0, "closed", "g"))
        else:
            log(word, "finished", "rewarded")
    return entries


def table_of(size):
    file = SqliteFile(None, write=True)
    for statement in schema.GROUPS:
        file.rows(statement)
    return GroupTable(file, size)


def groups_of(entries, size, at_once):
    """A capital letter is a member that failed."""
    table = table_of(size)
    for first in range(0, len(entries), at_once):
        take_in(table, entries[first : first + at_once], 10**9)
    described = []
    for group in (*table.closed_after({}, 100), *table.open_groups(0, 100)):
        names = "".join(
            one.session.upper() if one.result == "failed" else one.session for one in group.members.values()
        )
        cancelled = "".join(f" -{one.session}" for one in group.cancelling)
        described += [f"{group.state} {''.join(sorted(names))}{cancelled}"] * (group.name == "g")
    return described


@pytest.mark.parametrize("at_once", [1, 1000])
@pytest.mark.parametrize(
    ("size", "history", "expected"),
    [
        # The order of opening.
        (2, "+a +b a +c +d c d +f +g g f", ["complete cd", "complete fg", "open ab"]),
        (2, "+a +b +c +d d a c b", ["complete cd", "complete ab"]),
        (2, "^a a ^b b ^c c", ["complete ab", "open c"]),
        # The weights have moved since the others finished.
        (3, "^a ^b a b v2 ^c ^d ^f c d f", ["incomplete ab", "complete cdf"]),
        (3, "+a +b a b v2 +c +d +f c d f", ["incomplete ab", "complete cdf"]),
        (3, "^a ^b ^c a b v2 ^d ^f ^g d c f g", ["incomplete ab", "late c", "complete dfg"]),
        (3, "^a ^b a v2 b ^c ^d ^f c d f", ["incomplete ab", "complete cdf"]),
        # One group on both sides of an update.
        (2, "^a v2 ^b a b", ["complete ab"]),
        (3, "+a +b a v2 +c b c", ["complete abc"]),
        # Or is it two? The fourth shows that it cannot be told.
        (3, "+a +b a v2 +c +d +f b c d f", ["incomplete a", "late b", "late c", "open df"]),
        # One too many were started.
        (2, "^a ^b ^c a b c v2 ^d ^f d f", ["complete ab", "incomplete c", "complete df"]),
        (2, "^a ^b ^c a b v2 ^d ^f c d f", ["complete ab", "incomplete c", "complete df"]),
        (2, "^a ^b ^c a b v2 ^d ^f d c f", ["complete ab", "late c", "complete df"]),
        (2, "+a +b +c a b v2 +d +f d c f", ["complete ab", "incomplete ", "late c", "complete df"]),
        # Or the weights moved while a group was being opened. Then the rest of it joins no later one.
        (2, "+a +b a +c v2 +d d +f +g f g", ["incomplete ", "incomplete d", "complete fg", "open ab"]),
        (2, "v3 +a e2 +b b +c +d c d", ["incomplete ", "incomplete b", "complete cd"]),
        (2, "+a +b a +c +d v2 +d c d", ["complete cd", "open ab"]),
        # The trainer resumes from a checkpoint.
        (3, "v3 ^a ^b a b v4 e3 ^c ^d ^f c d f", ["incomplete ab", "complete cdf"]),
        (3, "v3 +a +b v4 e3 +c +d +f c d f", ["incomplete ", "complete cdf"]),
        (2, "v3 +a e2 +b ~ +c b c", ["incomplete ", "complete bc"]),
        (3, "v3 ^a ^b ^c a e2 b ^d ^f ^g d c f g", ["incomplete ab", "late c", "complete dfg"]),
        # Members that are moved, deleted or tried again.
        (2, "^a a >a ^b b", ["open b"]),
        (2, "+a +b a >a b +c c", ["complete bc"]),
        (2, "+a +b a xb", ["complete Ba"]),
        (2, "+a +b b +a a", ["complete ab"]),
        # The same ids at every step, and one agent of the first dies.
        (2, "+a +b a +a +b a b", ["complete Ba", "complete ab"]),
        (2, "+a +b b +a +b a b", ["complete Ab", "complete ab"]),
        (2, "+a +b b v2 +a +b a b", ["complete Ab", "complete ab"]),
        (3, "+a +b +c a b c +a +b +c c +a v2 +b +c a b c", ["complete abc", "complete ABc", "complete abc"]),
        (2, "+a -a +b b +a a +b b", ["complete Ab", "complete ab"]),
        (2, "+a +b -a -b +b +a a b", ["complete AB", "complete ab"]),
        # One that has failed stays counted, and its second try joins no later use.
        (2, "+a +b a -b +b b +c +d c d", ["complete Ba", "incomplete b", "complete cd"]),
        (2, "+a +b a xb +b +c +d b c d", ["complete Ba", "incomplete ", "late b", "complete cd"]),
        (2, "+a +b a -b +b -b +b b +c +d c d", ["complete Ba", "incomplete B", "incomplete b", "complete cd"]),
        (2, "+a +b a -b +c +b +d b c d", ["complete Ba", "late b", "complete cd"]),
        (3, "+a +b +c a b -c +d +c -c +c +f +g c d f g", ["complete Cab", "late c", "complete dfg"]),
        (2, "+a +b a -b +b b +a +b a b", ["complete Ba", "incomplete b", "complete ab"]),
        (2, "+a +b b -a +a a +a +b a b", ["complete Ab", "incomplete a", "complete ab"]),
        (2, "+a +b -a e0 +b b +c +d c d", ["complete AB", "incomplete b", "complete cd"]),
        (2, "+a -a +a +b a b +c +d c d", ["complete Aa", "incomplete b", "complete cd"]),
        (
            2,
            "+a v2 +b +c a -c +c c +d d +f +g f g",
            ["incomplete ", "late a", "complete Cc", "incomplete d", "complete fg"],
        ),
        # Or its id is that of a sandbox, which goes on to the next sample.
        (2, "+a -a +a a +b +c b c", ["complete Aa", "complete bc"]),
        (2, "+a +b a -b +b +c c +d +f d f", ["complete Ba", "incomplete ", "incomplete c", "complete df"]),
        # Its first members time out before the trainer has opened the rest.
        (3, "+a +b -a -b v2 +c c +d +f +g d f g", ["incomplete AB", "incomplete c", "complete dfg"]),
        (3, "+a +b a ! +c", ["complete a -b", "open c"]),
    ],
)
def test_named_groups(size, history, expected, at_once):
    assert groups_of(log_of(history), size, at_once) == expected


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ("+a +b +c a", ["open abc"]),
        ("+a +b +c a v2 c", ["complete ac -b"]),
        ("+a +b +c a c b", ["complete ac -b", "late b"]),
        ("+a +b +c xa b c", ["complete Abc"]),
        ("+a +b +c xa xb c", ["complete ABc"]),
        ("+a +b +c a v2 +b b", ["complete ab -c"]),
        ("+a +b +c a !", ["complete a -b -c"]),
        ("+a +b +c -a -b +a a c", ["complete Bac"]),
        ("+a +b +c xa +a a c", ["complete ac -b"]),
        ("+a +b +c -a b c +a a", ["complete Abc", "late a"]),
    ],
)
def test_a_declared_group_of_two_with_a_spare(history, expected):
    assert groups_of(log_of(history, Declaration(1, size=2, sessions=3)), 8, 1) == expected


def test_groups_that_a_reader_has_passed_are_forgotten_and_others_are_not():
    table, entries = table_of(1), log_of("^a a " * 1200)
    take_in(table, entries[:1100], 10**6)
    assert len(table.closed_after({}, 2000)) == 1100
    grouping = table.grouping()
    grouping.passed = {0: entries[49].stamp}
    table.save(grouping)
    take_in(table, entries[1100:], 10**6)
    assert [group.closed for group in table.closed_after({}, 2000)] == [entry.stamp for entry in entries[50:]]
