"""From a log to what a reader meets, without a server.

In a log, `g:a+` is the reward of rollout `a` in the group named `g`, `g:a-` its failure, `g:a` its opening, `g:a?` a
reward that waits for a teacher, and `g:b/a` an opening that replaces `a`. `a!` leaves the store, and `g.` closes `g`.
A name in capitals is declared, with one spare. Every group has a size of 2.
"""

import re
from contextlib import closing

import pytest

from slime_router.rollouts.cursors import Cursor
from slime_router.rollouts.groups.feed import stretch_after
from slime_router.rollouts.groups.grouper import forget_gone, take_in
from slime_router.rollouts.groups.table import FeedTables
from slime_router.rollouts.model import Declaration
from slime_router.rollouts.store.database import Database
from slime_router.rollouts.store.log import Details, Entry

STEP = re.compile(r"(?:(\w*):)?([a-z])(?:/([a-z]))?([-+?!]?)")
RESULTS = {"": "running", "+": "rewarded", "?": "rewarded", "-": "failed"}


def entry_of(stamp, step):
    if step.endswith("."):
        return Entry(stamp, 0, "closed", step[:-1])
    name, rollout, earlier, sign = STEP.fullmatch(step).groups()
    if sign == "!":
        return Entry(stamp, ord(rollout), "dropped")
    details = Details(
        group_id=name or None,
        declared=Declaration(1, 2, 3) if name.isupper() else None,
        replaces=ord(earlier) if earlier else 0,
        result=RESULTS[sign],
        awaits_teacher=sign == "?",
    )
    return Entry(stamp, ord(rollout), "changed", name or None, True, details)


@pytest.fixture
def tables(tmp_path):
    with closing(Database(tmp_path / "rollouts.db", write=True)) as database:
        database.file.rows("PRAGMA synchronous = OFF")
        yield FeedTables(database)


def log(tables, steps, at_once):
    entries = [(0, entry_of(tables.state().position + 1000 + at, step)) for at, step in enumerate(steps.split())]
    for some in [entries] if at_once else [[entry] for entry in entries]:
        take_in(tables, some, 2**30)


def met(tables, size=2, limit=100):
    cursor, found, more = Cursor(size=size), [], True
    while more:
        handouts, end, more = stretch_after(tables, cursor, limit)
        cursor = cursor._replace(position=end)
        for handout in handouts:
            members = "".join(chr(abs(one.rollout)) + "-" * (one.result == "failed") for one in handout.members)
            found.append(members if handout.verdict == "complete" else f"{handout.verdict}({members})")
    return " ".join(found)


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("g:a+ h:b+ h:c- g:d+", "bc- ad"),
        ("g:a+ :b+ :c-", "ungrouped(b)"),
        ("g:a+ g:b+ g:c+", "overfull(ab) overfull(c)"),
        ("g:a g:b g:c g:a+ g:b+", "overfull(ab)"),
        ("g:a g:b g:c/a g:b+", "overfull(a-b)"),
        ("g:a g:b g:a+ b!", "ab-"),
        ("g:a g:b g:a+ g. g:b+", "a late(b)"),
        ("g:a+ h:a+ g:b+ g:c+", "bc"),
        ("g:a? g:b+ h:c+ h:d+", "cd"),
        ("g:a? g:b+ h:c+ h:d+ g:a+", "cd ab"),
        ("g:a? g:b? g. g:b+ g:a+", "ab"),
        ("g:a? g:b+ a!", "ab"),
        ("G:a G:b G:c G:a+ G:b+ G:c+", "ab late(c)"),
        ("G:a G:b G:c G:a- G:b- G:c+", "a-b-c"),
        ("G:a G:b G:c G:a? G:b? G. G:a+ G:b+", "ab"),
        ("G:a G:b G:c G:a- G:b- G:d/c G:d+", "a-b-d"),
        ("G:a G:b G:c G:a- G:d/a G:b- G:c- G:d+", "b-c-d"),
        ("G:a G:b G:c G:a- G:b- G:c- G:d/c G:d+", "a-b-c- late(d)"),
        ("G:a G:b G:c G:d/a G:a+ G:b+ G:d+", "late(a) bd"),
        ("G:a G:b G:c h:a+ G:b- G:c+", "a-b-c"),
        ("G:a G:b G:c :d/a G:b- G:c+", "a-b-c"),
        ("G:a G:b G:c G.", ""),
    ],
)
def test_what_a_reader_of_groups_meets(tables, steps, expected, at_once):
    log(tables, steps, at_once)
    assert met(tables) == met(tables, limit=1) == expected


def test_a_reader_of_single_rollouts_meets_each_once_when_it_is_scored(tables):
    log(tables, "g:a? :b+ g:c g:d- h:b+ g:a+ c! h:a+", at_once=True)
    assert met(tables, size=0) == "b d- a"


@pytest.mark.parametrize(
    ("steps", "cancelled"),
    [("G:a G:b G:c G:a+", ""), ("G:a G:b G:c G:a? G:b?", "c"), ("g:a g:b g:a+ g.", "b"), ("G:a G. G:b G:c/a", "b")],
)
def test_the_members_that_a_closed_group_no_longer_needs(tables, steps, cancelled):
    log(tables, steps, at_once=True)
    assert "".join(chr(member.rollout) for member in tables.to_cancel()) == cancelled


@pytest.mark.parametrize(
    ("steps", "later", "expected"),
    [
        ("g:a+ g:b+ a! b!", "g:c+ g:d+", "cd"),
        ("g:a- a!", "g:b+", ""),
        ("g:a- g:b a!", "g:b+", "a-b"),
        ("g:a+ g:b a!", "g:b+ g:c+", "late(b) late(c)"),
    ],
)
def test_members_that_left_the_store_are_forgotten_without_mixing_a_group(tables, steps, later, expected):
    log(tables, steps, at_once=True)
    forget_gone(tables, kept=0)
    log(tables, later, at_once=True)
    assert met(tables) == expected
