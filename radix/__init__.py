"""The trie, and finding the turn that a prompt continues. It does no I/O."""

from radix.string_trie import StringRadixTrie

__all__ = ["StringRadixTrie"]
