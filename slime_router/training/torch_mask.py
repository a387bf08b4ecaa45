"""A tree's attention masks in torch, made on the device that the tree is on."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask

from slime_router.training.masks import sees

BLOCK = 128  # FlexAttention's own, in tokens.
SIZES_A_DOUBLING = 8


class AnyFloatMask(torch.Tensor):  # type: ignore[misc]
    """Takes the type of the floats that it is used with.

    On a GPU, attention in bfloat16 accepts a float32 mask without an error, and then computes wrong results. A model's
    config cannot be trusted for the type, since `model.to(...)` and autocast do not change it.
    """

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        tensors = (one for one in (*args, *kwargs.values()) if isinstance(one, torch.Tensor))
        floats = next((one for one in tensors if not isinstance(one, cls) and one.is_floating_point()), None)
        if floats is None:
            return super().__torch_function__(func, types, args, kwargs)

        def fitted(value: Any) -> Any:
            return value.as_subclass(torch.Tensor).to(floats.dtype) if isinstance(value, cls) else value

        return func(*map(fitted, args), **{name: fitted(value) for name, value in kwargs.items()})


def dense_mask(dtype: Any, subtree_ends: Any, positions: Any, window: int | None) -> Any:
    """`dtype` is the model's, as its config has it. If that is right, no layer has to convert the mask."""
    nodes = torch.arange(len(subtree_ends), device=subtree_ends.device)
    seen = sees(subtree_ends, positions, window, nodes[:, None], nodes[None, :])
    dtype = dtype if isinstance(dtype, torch.dtype) else torch.float32
    mask = torch.full(seen.shape, -torch.inf, dtype=dtype, device=nodes.device).masked_fill_(seen, 0)
    return mask[None, None].as_subclass(AnyFloatMask)


def rounded_size(nodes: int) -> int:
    """One of few sizes, and at most an eighth more, since FlexAttention is compiled for the shapes that it meets."""
    step = max(BLOCK, 2 ** nodes.bit_length() // 2 // SIZES_A_DOUBLING)
    return -(-nodes // step) * step


def padded_to(size: int, values: Any) -> Any:
    return torch.nn.functional.pad(values, (0, size - len(values)))


def block_mask(size: int, subtree_ends: Any, positions: Any, window: int | None) -> Any:
    """A mask for `size` nodes, of which those past the tree see only themselves. It looks at no pair of nodes."""
    blocks, device = -(-size // BLOCK), subtree_ends.device
    ends = torch.cat((subtree_ends, torch.arange(len(subtree_ends), blocks * BLOCK, device=device) + 1))
    positions = padded_to(len(ends), positions)
    # From here on, a table has a line for each block of queries and a column for each block of keys.
    starts = torch.arange(blocks, device=device) * BLOCK
    first_query = starts[:, None]
    least_end, most_end = ends.view(blocks, BLOCK).aminmax(dim=1)
    some = (starts <= first_query) & (first_query < most_end)
    every = (starts < first_query) & (first_query + BLOCK <= least_end)
    if window is not None:
        shallowest, deepest = positions.view(blocks, BLOCK).aminmax(dim=1)
        some &= deepest > shallowest[:, None] - window
        every &= shallowest > deepest[:, None] - window
    return BlockMask.from_kv_blocks(
        *_listed(some & ~every),
        *_listed(every),
        BLOCK_SIZE=BLOCK,
        mask_mod=lambda batch, head, query, key: sees(ends, positions, window, query, key),
        seq_lengths=(size, size),
    )


def _listed(table: Any) -> tuple[Any, Any]:
    """For each line, how many of its columns are set, and the columns with those first."""
    columns = table.to(torch.int8).argsort(dim=1, descending=True, stable=True)
    return table.sum(dim=1).int()[None, None], columns.int()[None, None]
