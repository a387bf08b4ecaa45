"""From a prompt to the turn that it continues: matching rules 2 to 6, over text or over ids."""

from collections.abc import Callable, Iterator
from itertools import chain, islice

from msgspec import Struct

from radix.resident import Entry, Mark
from radix.trie import Node, Trie
from radix.turn import Turn

# Without a session, a shorter common start is more likely chance than a trimmed reply.
MIN_KEPT_WITHOUT_SESSION = 8
# Bounds on one lookup's work where very many turns share a prompt: how many are looked at, newest first,
# and how many of those are compared token by token.
MAX_SCANNED = 8192
MAX_COMPARED = 32

Follow = Callable[[Turn, int, bytes, int], tuple[int, int]]
# The marks at a node, by session. A lone one stands bare: a dict for every turn would make the garbage collector's
# pauses grow with the cache.
Marks = Mark | dict[str, tuple[Mark, ...]]


class Search(Struct, frozen=True):
    """Which turns may match. `""` is the turns without a session; None is any session, or any variant."""

    session: str | None
    variant: tuple[str, tuple[str, ...]] | None = None  # The LoRA adapter and media digests.
    prefer: Callable[[Entry], bool] | None = None  # Among equal matches these come first, then the most recent.
    finished: bool = False  # The key is a rollout's text, not a prompt, so it may end in a reply that showed nothing.


def not_continued(entry: Entry) -> bool:
    return not entry.users


class Match(Struct, frozen=True, gc=False):
    """A prompt spells the first `kept` sampled tokens of a turn, and they end at byte `end` of its key."""

    entry: Entry
    kept: int
    end: int
    after_reply: bool  # The key runs through the node where the turn's shown reply ends.

    @property
    def whole(self) -> bool:
        return self.kept >= self.entry.turn.shown.tokens


def _with(marks: Marks | None, mark: Mark) -> Marks:
    if marks is None:
        return mark
    if isinstance(marks, Mark):
        marks = {marks.entry.resident.session: (marks,)}
    session = mark.entry.resident.session
    marks[session] = (*marks.pop(session, ()), mark)
    return marks


def _without(marks: Marks | None, mark: Mark) -> Marks | None:
    if marks is mark:
        return None
    assert isinstance(marks, dict)
    session = mark.entry.resident.session
    held = marks[session]
    at = held.index(mark)
    if len(held) > 1:
        marks[session] = held[:at] + held[at + 1 :]
    else:
        del marks[session]
    return marks or None


def _newest_first(marks: Marks, search: Search) -> Iterator[Mark]:
    found: Iterator[Mark]
    if isinstance(marks, Mark):
        found = iter((marks,) if search.session in (None, marks.entry.resident.session) else ())
    elif search.session is None:
        found = chain.from_iterable(map(reversed, reversed(marks.values())))
    else:
        found = reversed(marks.get(search.session, ()))
    found = islice(found, MAX_SCANNED)
    if search.variant is None:
        return found
    adapter, media = search.variant
    return (mark for mark in found if mark.entry.turn.adapter == adapter and extends(media, mark.entry.turn.media))


def extends(media: tuple[str, ...], earlier: tuple[str, ...]) -> bool:
    """Whether, for each kind of media, the earlier items are the first ones. A digest is `[kind:]hash`."""
    if not earlier:
        return True
    for kind in {digest.rpartition(":")[0] for digest in earlier}:
        before = [digest for digest in earlier if digest.rpartition(":")[0] == kind]
        now = [digest for digest in media if digest.rpartition(":")[0] == kind]
        if now[: len(before)] != before:
            return False
    return True


def _shortlist(marks: Marks, search: Search) -> list[Mark]:
    found = _newest_first(marks, search)
    chosen = list(islice(found, MAX_COMPARED))
    if search.prefer and len(chosen) == MAX_COMPARED:
        prefer = search.prefer
        chosen += islice((mark for mark in found if prefer(mark.entry)), 1)
    return chosen


class Index:
    def __init__(self, follow: Follow) -> None:
        self.trie = Trie()
        self.follow = follow

    def add(self, entry: Entry, anchor: Node, prompt: bytes, reply: bytes) -> Mark:
        """Index a turn whose prompt is `anchor`'s key followed by `prompt`, and whose shown reply is `reply`."""
        start = self.trie.insert(anchor, prompt)
        mark = Mark(entry, start, self.trie.insert(start, reply))
        start.starts = _with(start.starts, mark)
        mark.end.ends = _with(mark.end.ends, mark)
        return mark

    def remove(self, mark: Mark) -> None:
        mark.end.ends = _without(mark.end.ends, mark)
        self.trie.prune(mark.end)
        mark.start.starts = _without(mark.start.starts, mark)
        self.trie.prune(mark.start)

    def find(self, key: bytes, search: Search) -> list[Match]:
        """The equally good matches for `key`, the one to take first."""
        path, reach = self.trie.walk(key)
        spelled_whole: dict[Node, list[Mark]] = {}
        best: list[Match] = []
        for node in reversed(path):
            if node.depth > reach:
                continue
            if node.ends:
                for mark in _shortlist(node.ends, search):
                    spelled_whole.setdefault(mark.start, []).append(mark)
            if not node.starts:
                continue
            found = self._whole(spelled_whole.pop(node, []), key, search)
            if not found and not best and node.depth < len(key):
                found = self._partial(node, path, reach, key, search)
            if found:
                top = max((match.whole, match.end) for match in found)
                found = [match for match in found if (match.whole, match.end) == top]
                # An earlier prompt wins only if its reply reaches further and it has no fewer ancestors.
                if not best or (found[0].end > best[0].end and found[0].entry.depth >= best[0].entry.depth):
                    best = found
            if best and not spelled_whole:
                break
        if len(best) > 1:
            prefer = search.prefer or bool
            best.sort(key=lambda match: (prefer(match.entry), match.entry.turn.id), reverse=True)
        return best

    def _whole(self, marks: list[Mark], key: bytes, search: Search) -> list[Match]:
        found = []
        for mark in marks:
            turn = mark.entry.turn
            kept, end = self.follow(turn, turn.shown.tokens, key, mark.end.depth)
            if kept or (search.finished and turn.length and end == len(key)):
                found.append(Match(mark.entry, kept, end, True))
        return found

    def _partial(self, prompt: Node, path: list[Node], reach: int, key: bytes, search: Search) -> list[Match]:
        assert prompt.starts is not None
        on_path = set(path)

        def promise(mark: Mark) -> tuple[int, bool, int]:
            node: Node | None = mark.end
            while node is not None and node not in on_path:
                node = node.parent
            assert node is not None
            return min(node.depth, reach), bool(search.prefer and search.prefer(mark.entry)), mark.entry.turn.id

        found: list[Match] = []
        for mark in sorted(_newest_first(prompt.starts, search), key=promise, reverse=True)[:MAX_COMPARED]:
            match = Match(mark.entry, *self.follow(mark.entry.turn, 0, key, prompt.depth), False)
            if match.kept >= (1 if search.session or match.whole else MIN_KEPT_WITHOUT_SESSION):
                found.append(match)
        return found

    def with_prompt(self, key: bytes, search: Search) -> Entry | None:
        """The latest turn whose prompt is exactly `key`."""
        path, reach = self.trie.walk(key)
        if path[-1].starts and reach == len(key) == path[-1].depth:
            return next((mark.entry for mark in _newest_first(path[-1].starts, search)), None)
        return None
