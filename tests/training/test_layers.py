"""A tree batch gives the flat batch's logprobs, whatever layers the model has."""

import pytest

from slime_router import collate
from slime_router.core.layers import FULL, PLAIN, SLIDING, Layers, layers_of
from tests.harness import models

WINDOW = 4
TINY = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8,
        "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}  # fmt: skip
MIXED = {"sliding_window": WINDOW, "layer_types": [SLIDING, FULL]}
LINEAR = {f"linear_{name}": 4 for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")}
MODELS = {
    "qwen3": {},
    "gemma3_text": MIXED,
    "gpt_oss": MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "mistral": {"sliding_window": WINDOW},
    "lfm2": {"layer_types": ["conv", FULL]},
    "qwen3_5_text": LINEAR | {"layer_types": ["linear_attention", FULL]},
}
PROMPT = list(range(3, 12))
ROWS = [
    {"tokens": PROMPT + reply, "loss_mask": [0] * 9 + [1] * len(reply), "rollout_logp": [0] * (9 + len(reply))}
    for reply in ([20, 21, 22, 23, 24, 25], [20, 21, 30, 31], [40, 41, 42, 43, 44, 45, 46])
]  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
async def test_tree_and_flat_logprobs_agree(rig, name):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **TINY | MODELS[name])).eval()
    flat = [model(torch.tensor([row["tokens"]])).logits[0, len(PROMPT) - 1 : -1] for row in ROWS]

    def gap(batch):
        logits = model(**batch.model_inputs).logits.flatten(0, 1)[batch["sources"]]
        return (logits.log_softmax(-1) - torch.cat(flat).log_softmax(-1)).abs().max()

    assert gap(batch := collate(ROWS, layout="tree", config=model.config)) < 1e-4
    assert ("parents" in batch) == (name not in ("lfm2", "qwen3_5_text"))
    assert name == "qwen3" or gap(collate(ROWS, layout="tree")) > 0.01, "the plain mask is wrong for it"

    settings = {key: value for key, value in model.config.to_dict().items() if key != "vocab_size"}
    router = await rig.router(await rig.worker(models.with_template("", **settings)))
    await router.generate("Q")
    [recorded] = await router.rows()
    assert gap(collate([recorded | row for row in ROWS], layout="tree")) < 1e-4


@pytest.mark.parametrize("told", [False, True])
@pytest.mark.parametrize("kind", ["bfloat16", "float16", "float64"])
@pytest.mark.recent_transformers
def test_attention_gets_the_mask_in_the_models_own_floats(kind, told):
    """On a CPU a float32 mask would give the right result all the same, so this looks at what the kernel gets."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from transformers import AutoConfig, AutoModelForCausalLM

    kinds = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "scaled_dot_product" in str(func):
                kinds.add(kwargs["attn_mask"].dtype)
            return func(*args, **(kwargs or {}))

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **TINY)).to(getattr(torch, kind))
    batch = collate(ROWS, layout="tree", config=model.config if told else None)  # Its config still says float32.
    with Watching():
        logits = model(**{name: value.to("cpu") for name, value in batch.model_inputs.items()}).logits
    assert (kinds, type(logits)) == ({model.dtype}, torch.Tensor)


@pytest.mark.parametrize(
    ("config", "layers"),
    [
        ({"model_type": "llama"}, PLAIN),
        ({"model_type": "qwen2", "sliding_window": 32768, "use_sliding_window": False}, PLAIN),
        ({"model_type": "mistral", "sliding_window": None}, PLAIN),
        ({"text_config": {"model_type": "gemma3_text", "sliding_window": 512}}, Layers((FULL, SLIDING), 512)),
        ({"model_type": "novel", "sliding_window": 512}, Layers(("unknown_window",), 512)),
        ({"model_type": "nemotron_h", "mamba_head_dim": 64}, Layers(("other",))),
        ({"model_type": "lfm2", "conv_L_cache": 3}, Layers(("other",))),
        ({"model_type": "falcon", "alibi": True}, Layers(("other",))),
    ],
)
def test_layers_are_read_from_a_config_that_does_not_list_them(config, layers):
    assert layers_of(config) == layers


@pytest.mark.parametrize(("window", "is_tree"), [(4, False), (64, True)])
def test_a_window_of_unknown_layers_allows_a_tree_only_within_it(window, is_tree):
    batch = collate(ROWS, layout="tree", tensors="numpy", config={"model_type": "novel", "sliding_window": window})
    assert ("parents" in batch, len(batch["labels"])) == (is_tree, 17)
