"""How a client tells the benchmark's worker what to answer: in its request's rid."""

import re

ORDER = re.compile(rb'"(?:rid|safety_identifier)": ?"(?:~\w+-)?((\d+)\.(\d+)\.(\d+)\.(\d)[^"]*)')


def order(start: int, length: int, delay: float = 0, abort: bool = False) -> bytes:
    """A rid that asks for `length` tokens, from `start` in the corpus and ending in EOS. `abort` cuts them in two."""
    return b"%d.%d.%d.%d" % (start, length, delay * 1000, abort)
