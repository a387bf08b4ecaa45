"""`--favour-informative`: letting a task sit out passes while its groups teach nothing."""

from msgspec import Struct

from slime_router.runner.episode import PASSING_REWARD

# By how many of its groups in a row had equal rewards. No task rests for good, since the model keeps changing.
RESTS = (0, 3, 7)
# A task that has taught something before is near the edge of what the model can do, so it comes back sooner.
RESTS_ONCE_INFORMATIVE = (0, 0, 1, 3, 7)
# A model that improves will go on solving what it has always solved, so such a task is only checked now and then.
RESTS_SOLVED = (0, 15)


class TaskHistory(Struct, frozen=True):
    last_pass: int = -1
    streak: int = 0  # Of uninformative groups.
    was_informative: bool = False
    reward: float = 0.0  # The means of its last group.
    tokens: float = 0.0

    def after(self, pass_number: int, is_informative: bool, reward: float, tokens: float) -> "TaskHistory":
        streak = 0 if is_informative else self.streak + 1
        return TaskHistory(pass_number, streak, self.was_informative or is_informative, reward, tokens)

    def rests_in(self, pass_number: int) -> bool:
        rests: tuple[int, ...] = RESTS
        if self.was_informative:
            rests = RESTS_ONCE_INFORMATIVE
        elif self.reward >= PASSING_REWARD:
            rests = RESTS_SOLVED
        return pass_number <= self.last_pass + rests[min(self.streak, len(rests) - 1)]
