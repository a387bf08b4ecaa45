"""Many trees of turns, indexed by text, by ids and by tag."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec import Struct, structs

from radix.id_index import IdIndex
from radix.spelling import Vocabulary
from radix.text_index import TextIndex
from radix.tree import CachedTurn, Tree
from radix.turn import ID_BYTES, PromptText, Turn

# The Python objects around a turn, as measured by tracemalloc.
TURN_BYTES = 1100
# A root's context of this size is held once for all the trees that have it, such as those of a group.
SHARED_PROMPT_BYTES = 4096


class NewTurn(NamedTuple):
    """A turn to be indexed. The last two fields are spellings that its maker may have at hand."""

    turn: Turn
    prompt_text: PromptText | None  # None for a prompt that came as ids.
    spelled_context: bytes = b""
    reply_text: bytes | None = None


class TaggedTurns(Struct, gc=False, eq=False):
    """The turns that share a tag. The garbage collector would walk a whole dict of bare tuples."""

    turns: tuple[CachedTurn, ...]


class SharedPrompt(Struct, gc=False, eq=False):
    context: bytes
    roots: int = 0


def is_shared_prompt(turn: Turn) -> bool:
    return not turn.parent and len(turn.own_context) >= SHARED_PROMPT_BYTES


class Forest:
    """A forest never drops a tree by itself: its owner calls `remove`."""

    def __init__(self) -> None:
        self.by_ids = IdIndex()
        self.by_text = TextIndex()
        self.turns = 0
        self.tokens = 0
        self._trees: dict[int, Tree] = {}
        self._content_bytes = 0
        self._tags: dict[bytes, TaggedTurns] = {}
        self._prompts: dict[bytes, SharedPrompt] = {}

    def __del__(self) -> None:
        # The garbage collector cannot see these cycles.
        for tree in self._trees.values():
            for cached in tree.indexed.values():
                cached.in_ids = cached.in_text = None
            tree.indexed.clear()
        self.by_ids.trie.clear()
        self.by_text.trie.clear()

    @property
    def vocabulary(self) -> Vocabulary:
        return self.by_text.vocabulary

    def use_vocabulary(self, vocabulary: Vocabulary) -> None:
        self.by_text.vocabulary = vocabulary

    @property
    def bytes_used(self) -> int:
        return self._content_bytes + self.by_ids.trie.bytes + self.by_text.trie.bytes

    def tagged(self, tag: bytes) -> tuple[CachedTurn, ...]:
        if tag not in self._tags:
            return ()
        return self._tags[tag].turns

    def decode_for(self, key: bytes, session: str | None, hold: Callable[[Tree], object]) -> Iterator[None]:
        """The steps that decode the turns which came as ids and which a text lookup of `key` could need.

        `session` is as in a `Search`, but names none: use `decode` for a known tree. Decoding takes memory, so the
        owner is asked to `hold` each tree first.
        """
        index = self.by_text
        yield from index.decode_each(index.undecoded_roots_like(key, with_sessions=session is None))
        trees = list(dict.fromkeys(cached.tree for cached in index.begun_by(key, session) if cached.tree.undecoded))
        for tree in trees:
            hold(tree)
        for tree in trees:
            yield from self.decode(tree)

    def decode(self, tree: Tree) -> Iterator[None]:
        if tree.undecoded:
            yield from self.by_text.decode_each(list(tree.indexed.values()))

    def add(self, tree: Tree, new: NewTurn) -> None:
        """The tree gets a copy of the turn, which shares its long parts with other turns."""
        turn = new.turn
        if is_shared_prompt(turn):
            shared = self._prompts.setdefault(turn.own_context, SharedPrompt(turn.own_context))
            turn = structs.replace(turn, own_context=shared.context)
        if turn.source_id:
            turn = structs.replace(turn, source=tree.turns[turn.source_id])
        cached = CachedTurn(turn, tree, 0, as_text=new.prompt_text is not None)
        if turn.parent:
            parent = tree.indexed[turn.parent]
            parent.continuations += 1
            if turn.link == "whole":
                parent.leaf = False
            cached.depth = parent.depth + 1
        self._trees[tree.id] = tree
        tree.turns[turn.id], tree.indexed[turn.id] = turn, cached
        if turn.tag:
            self._tags[turn.tag] = TaggedTurns((*self.tagged(turn.tag), cached))
        self._count(turn, +1)
        self.by_ids.add(cached, new.spelled_context)
        self.by_text.add(cached, new.prompt_text, new.reply_text)

    def remove(self, tree: Tree) -> None:
        tree.indexing = "removed"
        self._trees.pop(tree.id, None)
        # Newest first, so that no trie node is merged only to be removed.
        for cached in reversed(tree.indexed.values()):
            self.by_ids.remove(cached)
            self.by_text.remove(cached)
            self._untag(cached)
            self._count(cached.turn, -1)
        tree.turns, tree.indexed = {}, {}

    def _untag(self, cached: CachedTurn) -> None:
        tag = cached.turn.tag
        if not tag:
            return
        others = tuple(other for other in self._tags.pop(tag).turns if other is not cached)
        if others:
            self._tags[tag] = TaggedTurns(others)

    def _count(self, turn: Turn, sign: int) -> None:
        tokens = (turn.own_context, turn.sampled)
        extras = (
            turn.logprobs,
            turn.params,
            turn.experts,
            turn.own_unexpanded,
            turn.note,
            turn.chat,
            turn.model,
            turn.agent,
        )
        size = TURN_BYTES + sum(map(len, tokens + extras))
        if turn.columns:
            size += sum(len(column.values) + len(column.offsets) for column in turn.columns.values())
        if is_shared_prompt(turn) and not self._is_only_holder(turn.own_context, sign):
            size -= len(turn.own_context)
        self.turns += sign
        self.tokens += sign * (sum(map(len, tokens)) // ID_BYTES)
        self._content_bytes += sign * size

    def _is_only_holder(self, context: bytes, sign: int) -> bool:
        """Counts a root in or out, and says whether it is the first or the last to have this context."""
        shared = self._prompts[context]
        shared.roots += sign
        if not shared.roots:
            del self._prompts[context]
        return shared.roots == max(sign, 0)
