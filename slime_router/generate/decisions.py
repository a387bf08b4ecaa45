"""What a generation does after an abort or a failure. Nothing here has an effect."""

from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from slime_router.core.config import OnAbort

BACK_OFF_SECONDS = 0.05
MAX_BACK_OFF_SECONDS = 1.0
# A change of version explains an abort only if we heard of it this recently. Workers are asked every second.
UPDATE_EXPLAINS_SECONDS = 1.5
# The modes in which the caller gets a trainer's `abort_all` as its answer.
ENDED_WITH_THE_STEP = ("auto", "return", "update")


class Next(Enum):
    DONE = auto()  # The worker has ended the reply.
    FINISH = auto()  # The tokens so far are a whole reply.
    RETURN = auto()  # Answer with an abort, and the tokens so far.
    RESUME = auto()  # Send the prompt and the tokens so far, with what is left of the budget.
    RESTART = auto()  # Send the prompt again, and drop the tokens so far.
    GIVE_UP = auto()  # Answer with an error that the client's SDK tries again.
    ASK_WORKER = auto()  # Find out the abort's cause, and decide again.


class Cause(Enum):
    UPDATE = auto()  # A pause, or new weights.
    END_OF_STEP = auto()  # A trainer wants its replies now.
    ALONE = auto()  # Other requests went on.
    ONLY_ONE = auto()  # No other request was running, so nothing tells whether the step has ended.


class Progress(NamedTuple):
    """A generation, when one of its attempts has ended early."""

    mode: OnAbort
    has_tokens: bool = True
    is_complete: bool = False
    has_one_version: bool = True
    is_resumable: bool = True  # It would go on as if it had never been interrupted.
    is_streamed: bool = False  # Its client has the tokens so far.
    is_stopped: bool = False
    is_suspended: bool = False
    takes_aborts: bool = True  # Its client would know a partial reply for what it is.
    was_aborted_alone: bool = False  # It has been resumed after an abort as the only request.


def how_to_go_on(progress: Progress) -> Next:
    if not progress.has_tokens or (progress.is_resumable and progress.mode != "restart"):
        return Next.RESUME
    return Next.RETURN if progress.is_streamed else Next.RESTART


def after_abort(progress: Progress, aborts_left: int, cause: Cause | None = None) -> Next:
    """`cause` is None until the worker has been asked."""
    if progress.is_stopped:
        return Next.RETURN
    if progress.is_suspended:
        return Next.FINISH if progress.is_complete else how_to_go_on(progress)
    if progress.mode == "return":
        return Next.RETURN
    if progress.is_complete and (progress.mode != "restart" or progress.has_one_version):
        return Next.FINISH
    if aborts_left <= 0:
        return Next.RETURN if progress.takes_aborts else Next.GIVE_UP
    if progress.mode in ("auto", "update") and cause is None:
        return Next.ASK_WORKER
    if progress.mode == "update" and cause is not Cause.UPDATE:
        return Next.RETURN
    is_second_time = cause is Cause.ONLY_ONE and progress.was_aborted_alone
    if progress.mode == "auto" and (cause is Cause.END_OF_STEP or is_second_time):
        return Next.RETURN
    return how_to_go_on(progress)


def after_failure(progress: Progress) -> Next:
    """The next step after a worker failed, having sent some tokens."""
    return Next.FINISH if progress.is_complete else how_to_go_on(progress)


class WorkerNews(NamedTuple):
    """What a worker says of itself just after an abort. The times are of `time.monotonic`."""

    is_paused: bool
    version_changed: bool  # Since the attempt began.
    version_at: float
    resumed_at: float


def explains_abort(news: WorkerNews, aborted_at: float, *, began_paused: bool) -> bool:
    """Whether the abort was for a weight update: it does not say why it happened."""
    if news.is_paused:
        return True
    if not news.version_changed:
        return False
    if began_paused and news.version_at <= news.resumed_at:
        return False  # That update was over before this attempt ran.
    return news.version_at > aborted_at - UPDATE_EXPLAINS_SECONDS


class AbortCount(NamedTuple):
    """What became of the requests that one worker was running when the first of them was aborted."""

    aborted: int
    going_on: int = 0  # Those that were there well before, and still run.
    unclear: int = 0  # Those that may have arrived after the abort, or ended before it.

    @property
    def all_aborted(self) -> bool:
        return not self.going_on and self.unclear < self.aborted


def cause_among(own: AbortCount, others: Iterable[AbortCount]) -> Cause:
    """The cause of an abort that no update explains, given the tally of its own worker and those of the others."""
    if not own.all_aborted:
        return Cause.ALONE
    if own.aborted > 1 or any(other.all_aborted for other in others):
        return Cause.END_OF_STEP
    return Cause.ONLY_ONE


def back_off_seconds(fruitless_attempts: int) -> float:
    return min(BACK_OFF_SECONDS * 2.0 ** (fruitless_attempts - 1), MAX_BACK_OFF_SECONDS)
