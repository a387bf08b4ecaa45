"""The mean length of replies and the time between turns, over the latest turns.

The scheduler needs them because many trainers never say that a rollout has ended.
"""

from collections import deque

REMEMBERED_TURNS = 512
RENEWED_EVERY = 16
# A rollout that has been idle for longer than this share of all gaps is taken to have ended.
GAPS_COVERED = 0.95
REPLY_DECAY = 0.98
# The first replies to end are the shortest. Until there are this many, a reply is taken to use a share of its budget.
ENOUGH_REPLIES, SHARE_OF_BUDGET = 64, 0.25


class TurnStats:
    def __init__(self) -> None:
        self.returning = 0.0  # The share of turns that follow another.
        self.longest_gap = 0.0
        self.reply_tokens = 0.0
        self._gaps: deque[float | None] = deque(maxlen=REMEMBERED_TURNS)
        self._noted = 0
        self._replies = 0

    def note_turn(self, gap: float | None) -> None:
        """`gap` is the time since its rollout's last reply, and None for a first turn."""
        self._gaps.append(gap)
        self._noted += 1
        if self._noted % RENEWED_EVERY and self._noted > REMEMBERED_TURNS // 4:
            return
        gaps = sorted(gap for gap in self._gaps if gap is not None)
        self.returning = len(gaps) / len(self._gaps)
        self.longest_gap = gaps[int(GAPS_COVERED * len(gaps))] if gaps else 0.0

    def note_reply(self, tokens: int) -> None:
        self.reply_tokens = REPLY_DECAY * (self.reply_tokens or tokens) + (1 - REPLY_DECAY) * tokens
        self._replies += 1

    def likely_reply(self, budget: int | None) -> float:
        if self._replies < ENOUGH_REPLIES:
            return SHARE_OF_BUDGET * (budget or 0)
        return min(self.reply_tokens, budget or self.reply_tokens)
