import pytest

from slime_router.core.sampling import Sampling
from slime_router.generate.decisions import (
    AbortCount,
    Cause,
    Next,
    Progress,
    WorkerNews,
    after_abort,
    after_failure,
    cause_among,
    explains_abort,
)

_, FINISH, RETURN, RESUME, RESTART, GIVE_UP, ASK_WORKER = Next


@pytest.mark.parametrize(
    ("progress", "aborts_left", "cause", "expected"),
    [
        (Progress("resume"), 1, None, RESUME),
        (Progress("resume"), 0, None, RETURN),
        (Progress("resume", is_complete=True), 0, None, FINISH),
        (Progress("resume", is_stopped=True, is_complete=True), 1, None, RETURN),
        (Progress("resume", is_resumable=False), 1, None, RESTART),
        (Progress("resume", is_resumable=False, is_streamed=True), 1, None, RETURN),
        (Progress("resume", is_resumable=False, has_tokens=False), 1, None, RESUME),
        (Progress("return", is_complete=True), 1, None, RETURN),
        (Progress("return", is_suspended=True), 0, None, RESUME),
        (Progress("return", is_suspended=True, is_complete=True), 0, None, FINISH),
        (Progress("restart"), 1, None, RESTART),
        (Progress("restart", is_complete=True), 1, None, FINISH),
        (Progress("restart", is_complete=True, has_one_version=False), 1, None, RESTART),
        (Progress("update"), 1, None, ASK_WORKER),
        (Progress("update"), 0, None, RETURN),
        (Progress("update"), 1, Cause.UPDATE, RESUME),
        (Progress("update"), 1, Cause.END_OF_STEP, RETURN),
        (Progress("auto"), 1, None, ASK_WORKER),
        (Progress("auto"), 1, Cause.UPDATE, RESUME),
        (Progress("auto"), 1, Cause.ALONE, RESUME),
        (Progress("auto"), 1, Cause.END_OF_STEP, RETURN),
        (Progress("auto"), 1, Cause.ONLY_ONE, RESUME),
        (Progress("auto", was_aborted_alone=True), 1, Cause.ONLY_ONE, RETURN),
        (Progress("auto", was_aborted_alone=True), 1, Cause.UPDATE, RESUME),
        (Progress("auto", was_aborted_alone=True), 1, Cause.ALONE, RESUME),
        (Progress("update"), 1, Cause.ALONE, RETURN),
        (Progress("resume", takes_aborts=False), 0, None, GIVE_UP),
        (Progress("resume", takes_aborts=False, is_stopped=True), 0, None, RETURN),
        (Progress("return", takes_aborts=False), 0, None, RETURN),
        (Progress("resume"), 1, Cause.END_OF_STEP, RESUME),
        (Progress("update", is_stopped=True), 1, Cause.UPDATE, RETURN),
    ],
)
def test_after_an_abort(progress, aborts_left, cause, expected):
    assert after_abort(progress, aborts_left, cause) is expected


@pytest.mark.parametrize(
    ("progress", "expected"),
    [
        (Progress("return"), RESUME),
        (Progress("restart"), RESTART),
        (Progress("restart", is_complete=True), FINISH),
        (Progress("resume", is_resumable=False, is_streamed=True), RETURN),
    ],
)
def test_after_a_failure(progress, expected):
    assert after_failure(progress) is expected


@pytest.mark.parametrize(
    ("news", "began_paused", "expected"),
    [
        (WorkerNews(True, False, 0, 0), False, True),
        (WorkerNews(False, False, 99.9, 0), False, False),
        (WorkerNews(False, True, 99.9, 0), False, True),
        (WorkerNews(False, True, 90, 0), False, False),
        (WorkerNews(False, True, 99.8, 99.9), True, False),
    ],
)
def test_whether_an_update_explains_an_abort_at_time_100(news, began_paused, expected):
    assert explains_abort(news, 100, began_paused=began_paused) is expected


@pytest.mark.parametrize(
    ("own", "others", "expected"),
    [
        (AbortCount(2), [], Cause.END_OF_STEP),
        (AbortCount(200, unclear=9), [AbortCount(0, going_on=200)], Cause.END_OF_STEP),
        (AbortCount(200, going_on=1), [AbortCount(200)], Cause.ALONE),
        (AbortCount(2, unclear=2), [], Cause.ALONE),
        (AbortCount(1, unclear=1), [], Cause.ALONE),
        (AbortCount(1), [], Cause.ONLY_ONE),
        (AbortCount(1), [AbortCount(0, going_on=3), AbortCount(1, unclear=5)], Cause.ONLY_ONE),
        (AbortCount(1), [AbortCount(1)], Cause.END_OF_STEP),
    ],
)
def test_what_the_other_requests_show(own, others, expected):
    assert cause_among(own, others) is expected


@pytest.mark.parametrize(
    ("asked", "forced", "expected"),
    [
        ({"temperature": 0, "top_k": 3}, {"temperature": 1}, {"temperature": 1, "top_k": 3}),
        ({"max_new_tokens": 5}, {"max_new_tokens": 9}, {"max_new_tokens": 5}),
        ({"max_new_tokens": 50}, {"max_new_tokens": 9}, {"max_new_tokens": 9}),
        ({"max_new_tokens": None}, {"max_new_tokens": 9}, {"max_new_tokens": 9}),
        ({}, {"max_new_tokens": 900}, {"max_new_tokens": 900}),
        ({"stop": "a"}, {"stop": ["b", "a"]}, {"stop": ["a", "b"]}),
        ({"stop": "a"}, {"stop": []}, {"stop": ["a"]}),
    ],
)
def test_a_sessions_sampling(asked, forced, expected):
    assert Sampling(asked).forced(forced).values == expected
