"""An attention mask for torch that fits a model with any type of floats."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch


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


def torch_mask(additive: Any, dtype: Any) -> Any:
    """`dtype` is the model's, as its config has it. If that is right, no layer has to convert the mask."""
    mask = torch.from_numpy(additive)
    return (mask.to(dtype) if isinstance(dtype, torch.dtype) else mask).as_subclass(AnyFloatMask)
