"""`layout=tree`, from the page to the gradient."""

import asyncio
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slime_router import RouterError, collate
from slime_router.cli import app
from slime_router.core.config import SMALL_MODEL
from slime_router.models.weights import load_weights
from slime_router.training.formats import read_rows
from tests.harness import models
from tests.harness.agents import reasoning_chat


@pytest.mark.parametrize("family", ["qwen3", "glm4moe"])
@pytest.mark.parametrize("per_turn", [False, True])
@pytest.mark.sockets
async def test_tree_pages_hold_the_same_rows_and_grow_linearly(rig, tmp_path, family, per_turn):
    worker = await rig.worker(models.family(family))
    router, sizes = await rig.router(worker), []
    for turns in (5, 50):
        await reasoning_chat(router, worker, str(turns), turns)
        sizes.append(
            len((await router.get(f"/trajectories?session_id={turns}&layout=tree&per_turn={per_turn}")).content)
        )
    assert sizes[1] < 12 * sizes[0]
    flags = ["--per-turn"] * per_turn
    await asyncio.to_thread(
        app, ["export", "--url", router.url, "--out", str(tmp_path / "out"), "--layout", "tree", *flags]
    )
    assert list(read_rows(tmp_path / "out")) == await router.rows(per_turn=per_turn)


async def test_a_group_sends_its_prompt_once_and_collates_either_way(router):
    for number in range(8):
        await router.generate(list(range(500, 1500)), f"s{number % 4}")
    for number in range(4):
        await router.reward(number, session_id=f"s{number}", group_id="g")
    [flat], [tree] = [(await router.groups(size=4, layout=layout))["groups"] for layout in ("flat", "tree")]
    assert sum(len(row["tokens"]) for row in tree["trajectories"]) == 1002
    for layout in ("flat", "tree"):
        one, other = (collate(group["trajectories"], layout=layout) for group in (flat, tree))
        assert list(one) == list(other) and all(torch.equal(one[name], other[name]) for name in one)
    assert (len(one["input_ids"]), len(one["labels"]), len(one["advantages"])) == (1002, 16, 8)
    with pytest.raises(RouterError, match="together"):
        collate(tree["trajectories"][1:])


ROW = st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=6)


@given(st.lists(ROW, max_size=8))
def test_each_distinct_prefix_is_one_node_that_sees_just_its_ancestors(given_rows):
    rows = []
    for pairs in given_rows:
        tokens, mask = [token for token, _ in pairs], [0, *(bit for _, bit in pairs[1:])]
        rows.append({"tokens": tokens, "loss_mask": mask, "rollout_logp": [-at * bit for at, bit in enumerate(mask)]})
    batch = collate(rows, layout="tree", tensors="numpy")
    paths = []
    for node, parent in enumerate(batch["parents"]):
        assert parent < 0 or parent in paths[-1], "depth first"
        paths.append([*(paths[parent] if parent >= 0 else []), node])
    prefixes = [tuple(batch["input_ids"][path]) for path in paths]
    assert sorted(prefixes) == sorted(
        {tuple(row["tokens"][: end + 1]) for row in rows for end in range(len(row["tokens"]))}
    )
    assert batch["position_ids"].tolist() == [len(path) - 1 for path in paths]
    for node, path in enumerate(paths):
        assert (batch["attention_mask"][0, 0, node] == 0).nonzero()[0].tolist() == path
        assert [other for other in range(node + 1) if node < batch["subtree_ends"][other]] == path
    found = zip(batch["rows"], batch["sources"], batch["labels"], batch["rollout_logp"], strict=True)
    assert [(row, prefixes[source], label, logprob) for row, source, label, logprob in found] == [
        (index, tuple(row["tokens"][:at]), row["tokens"][at], -at)
        for index, row in enumerate(rows)
        for at, bit in enumerate(row["loss_mask"])
        if bit
    ]


def test_rows_with_other_images_share_no_node():
    rows = [
        {"tokens": [1, 2], "loss_mask": [0, 1], "rollout_logp": [0, -1], "turns": [{"images": [name]}]}
        for name in "aab"
    ]
    assert collate(rows, layout="tree")["parents"].tolist() == [-1, 0, -1, 2]


def test_the_linear_form_gives_flex_attention_the_same_result():
    from torch.nn.attention.flex_attention import create_mask

    rows = [
        {"tokens": tokens, "loss_mask": [0] * 3, "rollout_logp": [0] * 3}
        for tokens in ([1, 2, 3], [1, 2, 4], [1, 5, 6])
    ]
    batch = collate(rows, layout="tree")
    ends = batch["subtree_ends"]
    mask = create_mask(lambda b, h, query, key: (key <= query) & (query < ends[key]), 1, 1, len(ends), len(ends), "cpu")
    assert torch.equal(mask, batch["attention_mask"] == 0)


def loss_and_gradients(model, rows, layout):
    batch = collate(rows, layout=layout)
    if layout == "tree":
        inputs = {name: batch[name][None] for name in ("input_ids", "position_ids")}
        logits = model(**inputs, attention_mask=batch["attention_mask"]).logits[0, batch["sources"]]
        labels, advantages = batch["labels"], batch["advantages"][batch["rows"]]
    else:
        mask = batch["loss_mask"][:, 1:].bool()
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, :-1][mask]
        labels, advantages = batch["input_ids"][:, 1:][mask], batch["advantages"][:, None].expand_as(mask)[mask]
    loss = -(logits.log_softmax(-1).gather(1, labels[:, None])[:, 0] * advantages).mean()
    return loss, torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["shared prompt", "forked chat"])
async def test_a_tree_gives_the_flat_batchs_loss_and_gradients(rig, tmp_path, shape):
    worker = await rig.worker()
    (template := tmp_path / "qwen3.jinja").write_text(models.template("qwen3"))
    router = await rig.router(worker, chat_template=str(template))
    for number, reward in enumerate((0, 1, 3)):
        if shape == "forked chat":
            await reasoning_chat(router, worker, str(number), 3, words=3)
        else:
            worker.say([" It is red.", " It is blue, I think.", " No idea."][number])
            await router.generate("Look closely at the picture on the wall, and name its colour:", str(number))
        await router.reward(reward, session_id=str(number), group_id="g")
    [flat], [tree] = [(await router.groups(size=3, layout=layout))["groups"] for layout in ("flat", "tree")]
    assert len(flat["trajectories"]) == (9 if shape == "forked chat" else 3)
    model = load_weights(SMALL_MODEL, "cpu")
    flat_loss, flat_gradients = loss_and_gradients(model, flat["trajectories"], "flat")
    tree_loss, tree_gradients = loss_and_gradients(model, json.loads(json.dumps(tree["trajectories"])), "tree")
    assert tree_loss.item() == pytest.approx(flat_loss.item(), abs=1e-4)
    assert (tree_gradients - flat_gradients).norm() < 1e-4 * flat_gradients.norm()
