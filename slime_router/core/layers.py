"""How a model's layers see earlier tokens. That decides which masks make a tree batch exact, if any can."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

FULL, SLIDING = "full_attention", "sliding_attention"
# These have a window in some or in all of their layers, though a config.json may not list the layers.
MIXED_MODELS = ("gemma2", "gemma3", "gemma3_text", "cohere2", "gpt_oss")
SLIDING_MODELS = ("mistral", "mixtral", "phi3", "phimoe", "starcoder2")
# Settings that give away layers which go by a token's place in the batch: recurrences, convolutions, chunks and ALiBi.
OTHER_LAYERS = ("mamba", "ssm_", "conv_", "linear_conv", "state_size", "hybrid_override_pattern", "layers_block_type",
                "block_types", "attention_chunk_size", "attention_types", "alibi")  # fmt: skip
OTHER_MODELS = ("rwkv", "xlstm", "bloom", "mpt")
EXPERTS_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "moe_topk", "moe_top_k",
                 "top_k_experts")  # fmt: skip


class Layers(Struct, frozen=True):
    types: tuple[str, ...] = (FULL,)  # Each once, under transformers' names.
    window: int | None = None


PLAIN = Layers()


def layers_of(config: Mapping[str, Any]) -> Layers:
    """From a config.json, or from a config of transformers as a dict."""
    config = config.get("text_config") or config
    kind = str(config.get("model_type", ""))
    window = None if config.get("use_sliding_window") is False else config.get("sliding_window")
    has_others = any(value and name.startswith(OTHER_LAYERS) for name, value in config.items())
    if config.get("layer_types"):
        types = set(config["layer_types"])
    elif has_others or kind.startswith(OTHER_MODELS):
        types = {"other"}
    elif not window:
        types = {FULL}
    elif kind in MIXED_MODELS:
        types = {FULL, SLIDING}
    else:
        types = {SLIDING} if kind in SLIDING_MODELS else {"unknown_window"}
    if types == {SLIDING} and kind in MIXED_MODELS:
        types.add(FULL)
    return Layers(tuple(sorted(types)), window if types & {SLIDING, "unknown_window"} else None)


def experts_top_k(config: Mapping[str, Any]) -> int | None:
    config = config.get("text_config") or config
    return next((config[name] for name in EXPERTS_TOP_K if isinstance(config.get(name), int)), None)
