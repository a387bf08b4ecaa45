import math
from pathlib import Path

import pytest

from slime_router.core.demand import Demand
from slime_router.core.versions import Versions
from slime_router.rollouts.groups.demand import DemandMeter, GroupResult
from slime_router.runner import pace
from slime_router.runner.choosing import TaskHistory
from slime_router.runner.episode import Crashed, Grade, Result, grade_in
from slime_router.runner.player import Verdict, verdict_on
from slime_router.runner.report import scores
from slime_router.runner.shell import anchored
from slime_router.runner.tally import Tally

EASY = pace.Conditions(100, 20, 0, 1000, are_calling=True, cpu=0.2, free_memory=0.75, memory_each=0, most=5000)


@pytest.mark.parametrize(
    ("change", "limit"),
    [
        ({}, 200),
        ({"running": 30}, 100),
        ({"are_calling": False, "in_flight": 0}, 116),
        ({"in_flight": 100, "capacity": 125}, 138),
        ({"in_flight": 100, "capacity": 90}, 100),
        ({"in_flight": 100, "capacity": 50}, 90),
        ({"in_flight": 100, "queued": 40}, 90),
        ({"cpu": 0.95}, 100),
        ({"memory_each": 0.011}, 128),
        ({"free_memory": 0.1}, 90),
        ({"most": 120}, 120),
    ],
)
def test_how_many_episodes_run_at_once(change, limit):
    assert pace.next_limit(100, EASY._replace(**change)) == limit


def trainer(**fields):
    return Demand(**{"updates": 5, "batch": 4, "stride": 1, "taken": 0, "wanted": 0, "ready": 0} | fields)


@pytest.mark.parametrize(
    ("demand", "staleness", "unfinished", "room"),
    [
        (trainer(batch=0), 3, 0, 1),
        (trainer(batch=0, ready=1), 3, 0, 0),
        (trainer(), 0, 1, 3),
        (trainer(taken=4), 0, 0, 0),
        (trainer(taken=4, ready=1), 1, 2, 1),
        (trainer(stride=10), 19, 0, 8),
        (trainer(taken=4, wanted=3), 0, 1, 2),
    ],
)
def test_room_for_groups(demand, staleness, unfinished, room):
    assert pace.room_for_groups(demand, staleness, unfinished) == room


@pytest.mark.parametrize(
    ("demand", "others", "may"),
    [
        (trainer(ready=2), [5, 6], True),
        (trainer(ready=3), [5, 6], False),
        (trainer(taken=1, ready=1), [5, 5, 6], False),
        (trainer(ready=3), [6, 6], True),
        (trainer(taken=4), [5, 6], True),
        (trainer(ready=3), [4, 6], True),
    ],
)
def test_a_quick_group_leaves_the_last_place_to_an_older_one(demand, others, may):
    assert pace.may_complete(demand, 6, others) is may


def test_the_trainers_batch_is_learnt_from_what_it_takes():
    meter = DemandMeter(versions := Versions())
    taken, stale = (GroupResult(1, 1, cause, 8, 100, is_identical=False) for cause in ("taken", "stale"))
    meter.note([taken, stale], wanted=3)
    assert meter.demand(2) == Demand(updates=0, batch=4, stride=1, taken=1, wanted=3, ready=2)
    meter.note([taken, taken], wanted=0)
    versions.advance("10")
    assert meter.demand(0) == Demand(updates=1, batch=3, stride=10, taken=0, wanted=0, ready=0)


@pytest.mark.parametrize(
    ("informative", "reward", "played"),
    [
        (range(30), 0, list(range(20))),
        ((), 0, [0, 4, 12]),
        ((), 1, [0, 16]),
        ((0,), 0, [0, 1, 2, 4, 8, 16]),
        ((0,), 1, [0, 1, 2, 4, 8, 16]),
        (range(5, 30), 0, [0, 4, *range(12, 20)]),
    ],
)
def test_a_task_rests_and_always_comes_back(informative, reward, played):
    history, passes = TaskHistory(), []
    for number in range(20):
        if not history.rests_in(number):
            passes.append(number)
            history = history.after(number, number in informative, reward, 0)
    assert passes == played


@pytest.mark.parametrize(
    ("change", "since_outage", "verdict"),
    [
        ({}, math.inf, Verdict.GRADE),
        ({"fault": "policy"}, 9, Verdict.GRADE),
        ({"fault": "infrastructure"}, 9, Verdict.AGAIN),
        ({"interrupted": True}, math.inf, Verdict.AGAIN),
        ({}, 1, Verdict.AGAIN),
        ({"outcome": "failed"}, 9, Verdict.ENDED),
    ],
)
def test_whether_an_episode_is_graded(change, since_outage, verdict):
    standing = {"outcome": None, "fault": "unknown", "interrupted": False, "idle": 5} | change
    assert verdict_on(standing, since_outage) is verdict


def test_grades():
    assert [grade_in(value) for value in (True, ".5", {"reward": 2, "parts": {"a": 1, "b": math.nan}})] == [
        Grade(1),
        Grade(0.5),
        Grade(2, {"a": 1}),
    ]
    for value in (None, "", "nan", "passed", math.inf, 1e200, {"score": 1}, {"reward": 1, "parts": [1]}, [1]):
        with pytest.raises(Crashed, match="is no reward"):
            grade_in(value)


def test_scores_count_each_task_once():
    found = scores([[1, 0, 0, 0], [1, 1, 1, 1], [0.5, 0.5]], 4)
    assert (found.tasks, found.episodes, found.mean_reward) == (3, 10, pytest.approx(1.75 / 3))
    assert found.standard_error == pytest.approx(0.2205, abs=1e-4)
    assert found.pass_at == pytest.approx({1: 1.25 / 3, 2: 1.5 / 3, 4: 1})


def test_quick_failures_of_a_few_tasks_do_not_stop_a_run():
    tally = Tally(4)
    assert not any(tally.note(order, Result(failure="x")) for order in range(0, 1000, 2) for _ in range(4))
    assert any(tally.note(order, Result(failure="x")) for order in range(1, 10, 2) for _ in range(4))


@pytest.mark.parametrize(
    ("command", "wanted"),
    [
        ("python grade.py", "python '@/grade.py'"),
        ('./run -t "$TASK_PROMPT"|python "grade.py"', "'@/run' -t \"$TASK_PROMPT\"|python '@/grade.py'"),
        ("cat answer.txt; python other.py; run; echo > grade.py", None),
        ("echo 'python grade.py'", None),
    ],
)
def test_a_command_finds_the_users_programs_and_the_agents_files(tmp_path, command, wanted):
    (here := Path(tmp_path, "my run")).mkdir()
    for name in ("grade.py", "run", "answer.txt"):
        (here / name).touch(0o755)
    assert anchored(command, here) == (wanted or command).replace("@", str(here))
