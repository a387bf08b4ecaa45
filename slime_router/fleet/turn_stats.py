"""The mean length of replies and the time between turns, over the latest turns.

The scheduler needs them because many trainers never say that a rollout has ended.
"""

from collections import deque

REMEMBERED_TURNS = 512
RENEWED_EVERY = 16
# A rollout that has been idle for longer than this share of all gaps is taken to have ended.
GAPS_COVERED = 0.95
REPLY_DECAY = 0.98


class TurnStats:
    def __init__(self) -> None:
        self.returning = 0.0  # The share of turns that follow another.
        self.longest_gap = 0.0
        self.reply_tokens = 0.0
        self._gaps: deque[float | None] = deque(maxlen=REMEMBERED_TURNS)
        self._noted = 0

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
