"""From a prompt to the turn that it continues, over any spelling of tokens.

Each turn is entered at two nodes of a trie: where its prompt ends, and where its shown reply ends. A lookup walks the
trie along the new prompt, and then looks back from the deepest node for the best turn:

    recorded:  "Q:" + " The cat"      prompt ends at "Q:", reply at "Q: The cat"
    lookup:    "Q: The cat\\nQ:"       passes both nodes, so it continues the whole reply
    lookup:    "Q: The dog"           passes only the first, so it keeps just " The"
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import chain, islice

from msgspec import Struct

from radix.spelling import Vocabulary
from radix.tree import CachedTurn, IndexEntry
from radix.trie import Node, Trie
from radix.turn import Turn

# Without a session, a shorter common start is more likely chance than a trimmed reply.
MIN_KEPT_WITHOUT_SESSION = 8
# Bounds on one lookup's work where very many turns share a prompt: how many are looked at, newest first,
# and how many of those are compared token by token.
MAX_SCANNED = 8192
MAX_COMPARED = 32

# The entries at a node, by session. A lone one stands bare: a dict for every turn would make the garbage collector's
# pauses grow with the cache.
Entries = IndexEntry | dict[str, tuple[IndexEntry, ...]]


def not_continued(cached: CachedTurn) -> bool:
    """Whether a turn is free for a prompt to go on from."""
    return not cached.continuations and not cached.tree.finished


def _no_preference(cached: CachedTurn) -> bool:
    return True


class Search(Struct, frozen=True):
    """Which turns may match."""

    session: str | None  # `""` is the turns without a session, and None is those of any session.
    adapter: str | None = None  # None is any adapter, with any media.
    media: tuple[str, ...] = ()  # A turn matches only if its own media are the first of these.
    prefer: Callable[[CachedTurn], bool] = _no_preference  # Among equal matches these come first, then the newest.
    finished: bool = False  # The key is a rollout's text, not a prompt, so it may end in a reply that showed nothing.


class Match(Struct, frozen=True, gc=False):
    """A prompt spells the first `kept` sampled tokens of a turn, and they end at byte `end` of its key."""

    cached: CachedTurn
    kept: int
    end: int
    after_reply: bool  # The key runs through the node where the turn's shown reply ends.

    @property
    def whole(self) -> bool:
        return self.kept >= self.cached.turn.shown.tokens


class Index(ABC):
    def __init__(self) -> None:
        self.trie = Trie()

    @abstractmethod
    def follow(self, turn: Turn, first: int, key: bytes, offset: int) -> tuple[int, int]:
        """How many of a turn's sampled tokens `key` spells, from token `first` at `offset`, and where they end."""

    @abstractmethod
    def text_of(self, key: bytes, offset: int, size: int, vocabulary: Vocabulary) -> bytes:
        """About `size` bytes of the text that `key` spells from `offset`."""

    def _enter(self, cached: CachedTurn, anchor: Node, prompt: bytes, reply: bytes) -> IndexEntry:
        """Index a turn whose prompt is `anchor`'s key followed by `prompt`, and whose shown reply is `reply`."""
        prompt_end = self.trie.insert(anchor, prompt)
        reply_end = self.trie.insert(prompt_end, reply)
        entry = IndexEntry(cached, prompt_end, reply_end)
        prompt_end.prompts = _with(prompt_end.prompts, entry)
        reply_end.replies = _with(reply_end.replies, entry)
        return entry

    def _erase(self, entry: IndexEntry) -> None:
        entry.reply_end.replies = _without(entry.reply_end.replies, entry)
        self.trie.prune(entry.reply_end)
        entry.prompt_end.prompts = _without(entry.prompt_end.prompts, entry)
        self.trie.prune(entry.prompt_end)

    def find_one(self, key: bytes, search: Search) -> Match | None:
        return next(iter(self.find(key, search)), None)

    def find(self, key: bytes, search: Search) -> list[Match]:
        """The equally good matches for `key`, the one to take first."""
        path, reach = self.trie.walk(key)
        whole_replies: dict[Node, list[IndexEntry]] = {}  # Passed so far, by the node at which their prompt ends.
        best: list[Match] = []
        for node in reversed(path):
            if node.depth > reach:
                continue
            if node.replies:
                for entry in _shortlist(node.replies, search):
                    whole_replies.setdefault(entry.prompt_end, []).append(entry)
            if not node.prompts:
                continue
            found = self._whole_matches(whole_replies.pop(node, []), key, search)
            if not found and not best and node.depth < len(key):
                found = self._partial_matches(node, path, reach, key, search)
            if found:
                best = _better(best, _longest(found))
            if best and not whole_replies:
                break
        if len(best) > 1:
            best.sort(key=lambda match: (search.prefer(match.cached), match.cached.turn.id), reverse=True)
        return best

    def _whole_matches(self, entries: list[IndexEntry], key: bytes, search: Search) -> list[Match]:
        found = []
        for entry in entries:
            turn = entry.cached.turn
            kept, end = self.follow(turn, turn.shown.tokens, key, entry.reply_end.depth)
            ends_in_hidden_reply = search.finished and turn.length > 0 and end == len(key)
            if kept or ends_in_hidden_reply:
                found.append(Match(entry.cached, kept, end, after_reply=True))
        return found

    def _partial_matches(self, prompt: Node, path: list[Node], reach: int, key: bytes, search: Search) -> list[Match]:
        """Turns with this prompt whose reply the key spells only in part, or in another way."""
        on_path = set(path)

        def promise(entry: IndexEntry) -> tuple[int, bool, int]:
            node = entry.reply_end
            while node not in on_path:
                assert node.parent is not None
                node = node.parent
            return min(node.depth, reach), search.prefer(entry.cached), entry.cached.turn.id

        found = []
        for entry in sorted(_newest_first(prompt.prompts, search), key=promise, reverse=True)[:MAX_COMPARED]:
            kept, end = self.follow(entry.cached.turn, 0, key, prompt.depth)
            match = Match(entry.cached, kept, end, after_reply=False)
            if kept and (search.session or match.whole or kept >= MIN_KEPT_WITHOUT_SESSION):
                found.append(match)
        return found

    def begun_by(self, key: bytes, session: str | None) -> Iterator[CachedTurn]:
        """The turns whose prompt is a start of `key`."""
        path, reach = self.trie.walk(key)
        for node in path:
            if node.prompts and node.depth <= reach:
                yield from (entry.cached for entry in _newest_first(node.prompts, Search(session)))

    def unfollowed(self, key: bytes, search: Search, least_depth: int) -> Iterator[IndexEntry]:
        """The turns with the longest prompt that `key` goes beyond, if that is at least so long."""
        path, reach = self.trie.walk(key)
        for node in reversed(path):
            if node.depth < least_depth:
                return
            if node.prompts and node.depth <= reach and node.depth < len(key):
                entries = _newest_first(node.prompts, search)
                first = next(entries, None)
                if first is not None:
                    yield from chain((first,), entries)
                    return

    def with_prompt(self, key: bytes, search: Search) -> CachedTurn | None:
        """The latest turn whose prompt is exactly `key`."""
        path, reach = self.trie.walk(key)
        last = path[-1]
        if not last.prompts or not reach == len(key) == last.depth:
            return None
        return next((entry.cached for entry in _newest_first(last.prompts, search)), None)


def _longest(matches: list[Match]) -> list[Match]:
    """Among siblings a whole reply beats a partial one, and then the longer wins."""
    top = max((match.whole, match.end) for match in matches)
    return [match for match in matches if (match.whole, match.end) == top]


def _better(later: list[Match], earlier: list[Match]) -> list[Match]:
    """The matches of an earlier prompt win only if their reply reaches further and they have no fewer ancestors."""
    if not later:
        return earlier
    if earlier[0].end > later[0].end and earlier[0].cached.depth >= later[0].cached.depth:
        return earlier
    return later


def _with(entries: Entries | None, entry: IndexEntry) -> Entries:
    if entries is None:
        return entry
    if isinstance(entries, IndexEntry):
        entries = {entries.cached.tree.session: (entries,)}
    session = entry.cached.tree.session
    entries[session] = (*entries.pop(session, ()), entry)  # Popped, so that the newest session comes last.
    return entries


def _without(entries: Entries | None, entry: IndexEntry) -> Entries | None:
    if entries is entry:
        return None
    assert isinstance(entries, dict)
    session = entry.cached.tree.session
    held = entries[session]
    if len(held) == 1:
        del entries[session]
    else:
        at = held.index(entry)
        entries[session] = held[:at] + held[at + 1 :]
    return entries or None


def _of_session(entries: Entries, session: str | None) -> Iterator[IndexEntry]:
    if isinstance(entries, IndexEntry):
        if session in (None, entries.cached.tree.session):
            return iter((entries,))
        return iter(())
    if session is None:
        return chain.from_iterable(map(reversed, reversed(entries.values())))
    return reversed(entries.get(session, ()))


def _newest_first(entries: Entries, search: Search) -> Iterator[IndexEntry]:
    for entry in islice(_of_session(entries, search.session), MAX_SCANNED):
        turn = entry.cached.turn
        if search.session and entry.cached.tree.replaced:
            continue
        if search.adapter is None or (turn.adapter == search.adapter and _begins_with(search.media, turn.media)):
            yield entry


def _shortlist(entries: Entries, search: Search) -> list[IndexEntry]:
    """The newest few, and the newest preferred one beyond them."""
    found = _newest_first(entries, search)
    chosen = list(islice(found, MAX_COMPARED))
    if len(chosen) == MAX_COMPARED:
        chosen += islice((entry for entry in found if search.prefer(entry.cached)), 1)
    return chosen


def _begins_with(media: tuple[str, ...], earlier: tuple[str, ...]) -> bool:
    """Whether, for each kind of media, the earlier items are the first ones. A digest is `[kind:]hash`."""
    if not earlier:
        return True
    for kind in set(map(_kind, earlier)):
        before = [digest for digest in earlier if _kind(digest) == kind]
        now = [digest for digest in media if _kind(digest) == kind]
        if now[: len(before)] != before:
            return False
    return True


def _kind(digest: str) -> str:
    return digest.rpartition(":")[0]
