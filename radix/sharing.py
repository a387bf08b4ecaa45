"""Holding each repeated context once within a tree.

A turn shares its parent's tokens by being its child. Turns with the same parent, or with none, can have much of their
context in common too: choices of one call, or a chat whose template drops old reasoning, so that every turn is a root.
Such a turn borrows the start of its context from an earlier one, its source, and holds only the rest:

    source:   system  question 1  <assistant>
    turn:     ---------- borrowed ----------  answer 1  question 2  <assistant>
"""

from itertools import islice

from msgspec.structs import replace

from radix.tree import CachedTurn, Tree
from radix.trie import common_length
from radix.turn import ID_BYTES, PromptText, Turn

# Less is not worth a reference.
LEAST_BORROWED = 32 * ID_BYTES
MAX_SOURCES = 16


def could_borrow(turn: Turn) -> bool:
    return len(turn.own_context) >= LEAST_BORROWED


def share(tree: Tree, turn: Turn, prompt_text: PromptText | None) -> tuple[Turn, PromptText | None]:
    """The same turn and text, without what an earlier turn of the tree holds already."""
    source, borrowed = _best_source(tree, turn)
    if source is None:
        return turn, prompt_text
    shared = source.turn
    turn = replace(turn, source=shared, source_id=shared.id, borrowed=borrowed, own_context=turn.own_context[borrowed:])
    if turn.own_unexpanded:
        borrowed = _common_ids(shared.unexpanded, turn.own_unexpanded)
        turn = replace(turn, borrowed_unexpanded=borrowed, own_unexpanded=turn.own_unexpanded[borrowed:])
    if prompt_text is None or source.in_text is None:
        return turn, prompt_text
    key = whole_text(source.parent, prompt_text)
    borrowed = common_length(source.in_text.prompt_end.key(), key, 0)
    if len(key) - borrowed >= len(prompt_text.text):
        return turn, prompt_text
    return turn, PromptText(prompt_text.after_reply, key[borrowed:], borrowed)


def whole_text(parent: CachedTurn | None, prompt_text: PromptText) -> bytes:
    """The text of a prompt from its very start."""
    if parent is None:
        return prompt_text.text
    assert parent.in_text is not None
    anchor = parent.in_text.reply_end if prompt_text.after_reply else parent.in_text.prompt_end
    return anchor.key() + prompt_text.text


def _common_ids(first: bytes, second: bytes) -> int:
    """The length of their common start, in bytes."""
    return common_length(first, second, 0) // ID_BYTES * ID_BYTES


def _best_source(tree: Tree, turn: Turn) -> tuple[CachedTurn | None, int]:
    place = turn.parent, turn.kept
    siblings = (one for one in reversed(tree.indexed.values()) if (one.turn.parent, one.turn.kept) == place)
    best, most = None, LEAST_BORROWED - 1
    for sibling in islice(siblings, MAX_SOURCES):
        if sibling.turn.borrowed + len(sibling.turn.own_context) <= most:
            continue
        common = _common_ids(sibling.turn.context, turn.own_context)
        if common > most:
            best, most = sibling, common
        if most == len(turn.own_context):
            break
    # So that 640 choices all borrow from the first, and not each from the one before.
    while best is not None and best.turn.borrowed >= most:
        best = tree.indexed[best.turn.source_id]
    return best, most
