"""Telling the rounding of 16-bit weights from a fault, by the gaps between recorded and scored logprobs.

Rounding leaves gaps of about 0.03, with a few up to ten times that. A wrong token, context or model leaves gaps of
whole nats, or moves the mean. The gaps here are those at temperature 1.
"""

import math
from collections.abc import Sequence

LARGEST_GAP = 3.0
HIGH_QUANTILE, HIGH_QUANTILE_GAP = 0.99, 0.75
MEAN_GAP = 0.06  # Of very many tokens.
TURN_MEAN_GAP = 0.08  # Some texts are more sensitive to rounding than others.
SCATTER = 0.3  # The mean of n gaps may be higher by this, over the root of n.


def mean_fault(total: float, tokens: int, limit: float = MEAN_GAP) -> str | None:
    limit += SCATTER / math.sqrt(tokens)
    if total / tokens > limit:
        return f"the mean gap of {tokens} tokens is {total / tokens:.2g}, above {limit:.2g}"
    return None


def turn_fault(gaps: Sequence[float]) -> str | None:
    """Why the gaps of one turn are more than rounding, if they are."""
    ordered = sorted(gaps)
    if ordered[-1] > LARGEST_GAP:
        return f"a gap is {ordered[-1]:.2g}, above {LARGEST_GAP:g}"
    high = ordered[math.ceil(HIGH_QUANTILE * len(ordered)) - 1]
    if high > HIGH_QUANTILE_GAP:
        return f"the {HIGH_QUANTILE:.0%} quantile of the gaps is {high:.2g}, above {HIGH_QUANTILE_GAP:g}"
    return mean_fault(sum(gaps), len(gaps), TURN_MEAN_GAP)
