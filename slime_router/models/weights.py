"""A causal language model in torch, for the embedded worker and for `verify`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.utils import logging

from slime_router.core.errors import RouterError, one_line
from slime_router.core.extras import require
from slime_router.models.model import FILES, code_files, model_folder

POSITIONS_AT_ONCE = 512


def load_weights(
    name: str,
    device: str | None = None,
    trust_remote_code: bool = False,
    *,
    dtype: str = "float32",
    device_map: str | None = None,
) -> Any:
    """In float32, sampling and scoring agree closely. A `device_map` spreads the layers over devices."""
    logging.disable_progress_bar()
    # If several threads make MKL's first cosine, one in a few hundred processes gets it wrong by 1e-4. The rotary
    # embeddings would carry that into the logprobs.
    torch.ones(1).cos()
    folder = model_folder(name, [*FILES, "*.safetensors", "*.safetensors.index.json", *code_files(trust_remote_code)])
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, device_map=device_map, trust_remote_code=trust_remote_code
        )
        return (model if device_map else model.to(device)).eval()
    except (OSError, ValueError, RuntimeError, AssertionError) as error:
        raise RouterError(f"cannot load the weights of {name!r}: {one_line(error)}") from None


def with_adapter(model: Any, folder: Path) -> Any:
    require("peft", "torch", "--adapter")
    from peft import PeftModel

    if not (folder / "adapter_config.json").is_file():
        raise RouterError(f"{folder} is not an adapter's folder: it has no adapter_config.json")
    return PeftModel.from_pretrained(model, folder).merge_and_unload()


def forward(model: Any, ids: Any, cache: Any, **options: Any) -> Any:
    """The logits after `ids`, which are added to `cache`."""
    return model(ids, use_cache=True, cache=cache, **options).logits


def score(
    model: Any, ids: Sequence[int], temperatures: Sequence[float], masks: Sequence[Sequence[int]] = ()
) -> list[float]:
    """The logprob of every token but the first: at its own temperature, and within its mask unless that is empty."""
    logprobs: list[float] = []
    tokens, cache = torch.tensor([ids], device=model.device), DynamicCache(config=model.config)
    scale = torch.tensor(temperatures, dtype=torch.float32, device=model.device)[:, None]
    with torch.inference_mode():
        for start in range(0, len(ids) - 1, POSITIONS_AT_ONCE):
            end = min(start + POSITIONS_AT_ONCE, len(ids) - 1)
            scaled = forward(model, tokens[:, start:end], cache)[0].to(scale) / scale[start + 1 : end + 1]
            for logits, mask in zip(scaled, masks[start + 1 : end + 1], strict=False):
                if mask:
                    kept = logits[list(mask)]
                    logits.fill_(-torch.inf)[list(mask)] = kept
            logprobs += scaled.log_softmax(-1).gather(1, tokens[0, start + 1 : end + 1, None])[:, 0].tolist()
    return logprobs
