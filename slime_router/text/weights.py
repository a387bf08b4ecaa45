"""A causal language model in torch, for the embedded worker and for `verify`."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from slime_router.errors import RouterError
from slime_router.text.model import FILES, model_folder, one_line

POSITIONS_AT_ONCE = 512


def load_weights(name: str, device: str | None = None, trust_remote_code: bool = False) -> Any:
    """In float32, so that sampling and scoring agree closely."""
    logging.disable_progress_bar()
    folder = model_folder(
        name, [*FILES, "*.safetensors", "*.safetensors.index.json", *(["*.py"] if trust_remote_code else [])]
    )
    try:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, trust_remote_code=trust_remote_code)
        return model.to(device or ("cuda" if torch.cuda.is_available() else "cpu")).eval()
    except (OSError, ValueError, RuntimeError, AssertionError) as error:
        raise RouterError(f"cannot load the weights of {name!r}: {one_line(error)}") from None


def score(model: Any, ids: Sequence[int], temperatures: Sequence[float]) -> list[float]:
    """The logprob of every token but the first, each at its own temperature."""
    logprobs: list[float] = []
    tokens, cache = torch.tensor([ids], device=model.device), None
    scale = torch.tensor(temperatures, device=model.device)[:, None]
    with torch.inference_mode():
        for start in range(0, len(ids) - 1, POSITIONS_AT_ONCE):
            end = min(start + POSITIONS_AT_ONCE, len(ids) - 1)
            result = model(tokens[:, start:end], past_key_values=cache, use_cache=True)
            cache, scaled = result.past_key_values, result.logits[0] / scale[start + 1 : end + 1]
            logprobs += scaled.log_softmax(-1).gather(1, tokens[0, start + 1 : end + 1, None])[:, 0].tolist()
    return logprobs
