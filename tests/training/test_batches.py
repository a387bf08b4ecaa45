"""FlexAttention's masks, the choice of a layout, micro-batches, and rows as arrays."""

import base64
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from radix import experts
from slime_router import RouterError, collate, micro_batches
from slime_router.training.masks import numpy_mask
from slime_router.training.torch_mask import BLOCK, rounded_size
from slime_router.training.whole_rows import with_lists
from tests.training.test_layers import MODELS, TINY

FLEX = {"attn_implementation": "flex_attention"}
DENSE = {"hidden_size": 2048}  # As Qwen3-1.7B, on which the times were measured.
RECURRENT = {"layer_types": ["linear_attention"]}


def row(context, reply, advantage=1.0):
    mask = [0] * len(context) + [1] * len(reply)
    return {"tokens": context + reply, "loss_mask": mask, "rollout_logp": [0.0] * len(mask), "advantage": advantage}


def group(prompt, reply, size=8, seed=0):
    chance = random.Random(seed)
    shared = chance.choices(range(64), k=prompt)
    return [row(shared, chance.choices(range(64), k=reply), chance.gauss()) for _ in range(size)]


def chat(turns, question=200, reasoning=300, answer=175):
    chance, history, rows = random.Random(0), [], []
    for _ in range(turns):
        history, said = history + chance.choices(range(64), k=question), chance.choices(range(64), k=answer)
        rows.append(row(history, chance.choices(range(64), k=reasoning) + said))
        history = history + said
    return rows


def tiny(name, attention, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **TINY | MODELS[name] | changes)).eval()
    model.config._attn_implementation = attention
    return model


def flat_logprobs(model, rows):
    for one in rows:
        tokens, trained = torch.tensor(one["tokens"]), torch.tensor(one["loss_mask"]).nonzero()[:, 0]
        yield model(tokens[None]).logits[0].log_softmax(-1)[trained - 1, tokens[trained]]


@pytest.mark.parametrize("window", [None, 1, 100, 128, 400])
@pytest.mark.parametrize("rows", [group(700, 90), chat(6, 40, 150, 60), group(1, 300, 3) + group(256, 128, 2, seed=1)])
def test_a_block_masks_tables_and_its_function_say_what_the_dense_mask_says(rows, window):
    batch = collate(rows, layout="tree", config=FLEX | {"model_type": "mistral", "sliding_window": window})
    mask, nodes = batch["attention_mask"], len(batch["input_ids"])
    size = batch.model_inputs["input_ids"].shape[1]
    expected = torch.eye(size, dtype=torch.bool)
    dense = numpy_mask(batch["subtree_ends"].numpy(), batch["position_ids"].numpy(), window)
    expected[:nodes, :nodes] = torch.from_numpy(dense[0, 0] == 0)

    def spread(counts, columns):
        table = torch.zeros(size // BLOCK, size // BLOCK, dtype=torch.bool)
        for line, count in enumerate(counts[0, 0]):
            table[line, columns[0, 0, line, :count].long()] = True
        return table.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)

    some, every = spread(mask.kv_num_blocks, mask.kv_indices), spread(mask.full_kv_num_blocks, mask.full_kv_indices)
    at = torch.arange(size)
    assert torch.equal(every | (some & mask.mask_mod(0, 0, at[:, None], at[None, :])), expected)
    assert not (some & every).any()
    if window is None:
        blocks = expected.view(size // BLOCK, BLOCK, -1, BLOCK).any(3).any(1)
        assert torch.equal((some | every)[::BLOCK, ::BLOCK], blocks), "no block is computed in vain"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("name", ["qwen3", "gemma3_text", "gpt_oss", "mistral"])
@torch.no_grad()
def test_flex_attention_gives_the_flat_rows_logprobs(name, monkeypatch):
    """The kernel is compiled, since only then does it go by the mask's tables."""
    from transformers.integrations import flex_attention
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    window = {"sliding_window": 150} if name != "qwen3" else {}
    model, rows = tiny(name, "eager", **window), group(300, 70, 3) + chat(3, 20, 60, 30)
    if name == "gpt_oss":  # On a CPU the kernel cannot have attention sinks, so these take nothing.
        for layer in model.model.layers:
            layer.self_attn.sinks.fill_(-1e4)

        def without_sinks(*args, s_aux, **kwargs):
            return flex_attention.flex_attention_forward(*args, **kwargs)

        monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "flex_attention", without_sinks)
    flat = torch.cat(list(flat_logprobs(model, rows)))
    model.config._attn_implementation = "flex_attention"
    batch = collate(rows, layout="tree", config=model.config).to("cpu")
    assert batch.is_tree and (batch.logprobs(model) - flat).abs().max() < 1e-3


@pytest.mark.slow
def test_the_inputs_for_200_000_nodes_take_under_500_mb():
    script = """
import resource, numpy as np, torch, slime_router.training.torch_mask
from slime_router import collate
rows = [{"tokens": np.r_[np.zeros(8000, int), np.full(24_000, n + 1)], "loss_mask": np.ones(32_000),
         "rollout_logp": np.zeros(32_000)} for n in range(8)]
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
config = {"attn_implementation": "flex_attention", "model_type": "gemma3", "sliding_window": 1024}
batch = collate(rows, layout="tree", config=config)
print(len(batch["input_ids"]), len(batch.model_inputs["attention_mask"]))
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    nodes, masks, kilobytes = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert (nodes, masks) == (200_000, 2) and kilobytes < 500_000


def test_flex_batches_come_in_few_sizes_with_little_padding():
    sizes = {nodes: rounded_size(nodes) for nodes in range(16_385, 32_769)}
    assert len(set(sizes.values())) == 8
    assert all(nodes <= size <= 1.125 * nodes for nodes, size in sizes.items())


@pytest.mark.parametrize(
    ("rows", "config", "is_tree"),
    [
        (group(8192, 1024), DENSE, True),
        (group(4096, 4096), DENSE, False),
        (chat(50), DENSE, True),
        (group(4096, 4096), DENSE | FLEX, True),
        (group(8192, 1024), DENSE | {"attn_implementation": "flash_attention_2"}, False),
        (group(4096, 4096), None, True),
    ],
)
def test_a_tree_is_chosen_only_where_it_is_exact_and_quicker(rows, config, is_tree):
    assert collate(rows, layout="tree", tensors="numpy", config=config).is_tree == is_tree


GROUPS = st.lists(st.tuples(st.integers(1, 30), st.integers(1, 20), st.integers(1, 5)), max_size=6)


@given(GROUPS, st.integers(50, 300), st.integers(1, 5), st.sampled_from([FLEX, {"hidden_size": 16}, RECURRENT]))
@settings(deadline=None)
def test_micro_batches_fit_the_budget_and_hold_each_trained_token_once(groups, budget, ranks, config):
    rows = [one for seed, sizes in enumerate(groups) for one in group(*sizes, seed=seed)]
    batches = micro_batches(rows, budget, ranks=ranks, config=config)
    assert len(batches) % ranks == 0
    assert all(batch.model_inputs["input_ids"].numel() <= budget for batch in batches)
    trained = {}
    for batch in batches:
        for place, index in enumerate(batch["row_indexes"].tolist()):
            assert index not in trained and batch["advantages"][place] == np.float32(rows[index]["advantage"])
            trained[index] = batch["labels"][batch["rows"] == place].tolist()
    assert trained == {index: one["tokens"][-sum(one["loss_mask"]) :] for index, one in enumerate(rows)}


def test_micro_batches_keep_groups_together_and_give_ranks_even_shares():
    rows = [one for seed in range(9) for one in group(800, 100, seed=seed)]
    random.Random(0).shuffle(rows)
    assert [len(batch["row_indexes"]) for batch in micro_batches(rows, 3000, config=FLEX)] == [8] * 9
    sizes = [len(batch["input_ids"]) for batch in micro_batches(rows, 3000, ranks=4, config=FLEX)]
    shares = [sum(sizes[rank::4]) for rank in range(4)]
    assert max(shares) < 1.2 * min(shares)
    with pytest.raises(RouterError, match="longest row alone has 900"):
        micro_batches(rows, 899)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "gemma3_text", "lfm2"])
def test_the_gradients_of_micro_batches_add_up_to_the_flat_batchs(name):
    model, rows = tiny(name, "sdpa"), group(30, 4) + group(3, 20, 3, seed=1) + chat(4, 3, 5, 2)

    def gradients(losses):
        model.zero_grad()
        for loss in losses:
            loss.backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    flat = gradients(one["advantage"] * own.sum() for one, own in zip(rows, flat_logprobs(model, rows), strict=True))
    for ranks in (1, 3, 16):  # The last has more ranks than rows.
        batches = micro_batches(rows, 50, ranks=ranks, config=model.config)
        summed = gradients((batch.logprobs(model) * batch["advantages"][batch["rows"]]).sum() for batch in batches)
        assert torch.allclose(summed, flat, atol=1e-4 * flat.abs().max())


@pytest.mark.parametrize(("values", "size"), [([0, 255], 1), ([-1, 127], 1), ([-1, 255], 2), ([511], 2), ([70_000], 4)])
def test_experts_are_stored_in_the_smallest_type_that_holds_them(values, size):
    fields = experts.packed(np.array(values, experts.WIRE))
    assert len(fields["experts"]) == size * len(values)
    assert np.frombuffer(fields["experts"], fields["experts_kind"]).tolist() == values


@pytest.mark.sockets
@pytest.mark.parametrize("layout", ["flat", "tree"])
async def test_rows_as_arrays_hold_what_json_holds(router, layout):
    from slime_router import AsyncClient

    async with AsyncClient(router.url) as client:
        for number in range(2):
            async with client.session(return_routed_experts=True, metadata={"big": 2**70}) as session:
                first = await session.generate(input_ids=[500, 501])
                await session.generate(input_ids=[500, 501, *first["output_ids"], 600 + number])
                await session.reward(number, group_id="g")
        query = {"layout": layout, "routed_experts": True, "top_p": True, "confirm": False}
        for read in (
            lambda **more: client.groups(1, size=2, **query, **more),
            lambda **more: client.page(**query, **more),
        ):
            pages = [await read(), await read(arrays=True)]
            as_json, as_arrays = (page.get("groups", [page])[0].pop("trajectories") for page in pages)
            assert pages[0] == pages[1] and len(as_json) == 2
            for one, other in zip(as_json, as_arrays, strict=True):
                assert other["tokens"].dtype == np.int32 and other["routed_experts"].itemsize < 4
                widened = base64.b64encode(other["routed_experts"].astype("<i4").data).decode()
                assert with_lists(other) | {"routed_experts": widened} == one
            one, other = (collate(rows, layout=layout) for rows in (as_json, as_arrays))
            assert all(torch.equal(one[name], other[name]) for name in one)
