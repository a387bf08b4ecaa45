"""A prompt that goes on from an earlier prompt, but keeps no token of its reply, as when a leading space is stripped.

No turn matches, so nothing links the two. It is a fork all the same.
"""

from itertools import islice
from typing import NamedTuple

from radix.index import MAX_COMPARED, MIN_KEPT_WITHOUT_SESSION, Index, Match, Search
from radix.pending import END_BYTES, reappears, resembles
from radix.spelling import Vocabulary
from radix.tree import CachedTurn


class PassedOver(NamedTuple):
    cached: CachedTurn
    fork: str


def passed_over(
    index: Index, key: bytes, search: Search, match: Match | None, vocabulary: Vocabulary
) -> PassedOver | None:
    """Without a session, a turn of another rollout counts only if its reply is long, and is clearly there."""
    if match and (not match.whole or not match.cached.continuations):
        return None  # There is no later turn that it could have passed.
    dropped = None
    for entry in islice(index.unfollowed(key, search, match.end if match else 1), MAX_COMPARED):
        cached = entry.cached
        is_related = bool(search.session) or (match is not None and match.cached.tree is cached.tree)
        if not cached.leaf or cached.turn.shown.tokens < (1 if is_related else MIN_KEPT_WITHOUT_SESSION):
            continue
        if match and not is_related:
            continue
        reply = vocabulary.spell(cached.turn.sampled_ids(0, cached.turn.shown.tokens), hide_specials=True).strip()
        rest = index.text_of(key, entry.prompt_end.depth, len(reply) + 2 * END_BYTES, vocabulary).lstrip()
        if reappears(reply, rest) or (is_related and resembles(reply, rest)):
            return PassedOver(cached, "edited")
        if is_related and dropped is None:
            dropped = PassedOver(cached, "reply_dropped")
    return dropped
