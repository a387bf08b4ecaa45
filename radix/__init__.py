"""The trie, and finding the turn that a prompt continues. It does no I/O."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from radix.string_trie import StringRadixTrie

__all__ = ["StringRadixTrie"]


def __getattr__(name: str) -> Any:
    """The trie is imported on first use, since it loads two tokenizer libraries."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from radix.string_trie import StringRadixTrie

    return StringRadixTrie
