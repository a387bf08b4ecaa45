"""The forest of recorded turns and its index. Pure: no I/O and no HTTP."""

from radix.string_trie import StringRadixTrie

__all__ = ["StringRadixTrie"]
