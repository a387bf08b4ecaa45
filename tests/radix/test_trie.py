import pygtrie
from hypothesis import given
from hypothesis import strategies as st

from radix.trie import Trie

keys = st.text("ab", min_size=1, max_size=12).map(str.encode)


def stored_prefixes(trie, key):
    path, reach = trie.walk(key)
    return [node.key() for node in path if node.replies and node.depth <= reach]


@given(st.lists(st.tuples(st.booleans(), keys), max_size=60), st.lists(keys, min_size=1, max_size=10))
def test_the_trie_agrees_with_pygtrie(operations, probes):
    ours, theirs = Trie(), pygtrie.CharTrie()
    for add, key in operations:
        if add:
            node = ours.insert(ours.root, key)
            assert theirs.setdefault(key.decode(), node) is node, "a node in use keeps its identity"
            node.replies = {"": (key,)}
        elif theirs:
            node = theirs.pop(sorted(theirs)[len(key) % len(theirs)])
            node.replies = None
            ours.prune(node)
        for probe in [*probes, key]:
            assert stored_prefixes(ours, probe) == [step.key.encode() for step in theirs.prefixes(probe.decode())]
            reach = max((size for size in range(len(probe) + 1) if theirs.has_node(probe[:size].decode())), default=0)
            assert ours.walk(probe)[1] == reach
    for node in theirs.values():
        node.replies = None
        ours.prune(node)
    assert (ours.bytes, ours.root.children, ours.root.initials) == (0, (), b"")


def test_a_deep_trie_needs_no_recursion():
    trie = Trie()
    node = trie.root
    for _ in range(20_000):
        node = trie.insert(node, b"xy")
    assert trie.walk(b"xy" * 20_000)[0][-1] is node
    trie.prune(node)
    assert trie.bytes == 0
