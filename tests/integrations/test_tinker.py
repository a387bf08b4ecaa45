"""The `tinker` export, read by that SDK's own types."""

import asyncio
import contextlib

import pytest

from slime_router import RouterError
from slime_router.cli import app
from tests.harness import images, trainers
from tests.harness.worker import IMAGE_LENGTH
from tests.system.test_docs import blocks

pytestmark = pytest.mark.trainers


async def exported(router, folder, *flags):
    trainers.put_on_path()
    command = ["export", "--url", router.url, "--format", "tinker", "--group-size", "2", *flags]
    await asyncio.to_thread(app, [*command, "--out", str(folder / "data.jsonl")])
    with contextlib.chdir(folder):
        exec(blocks("trainers.md", "python")[-1], names := {})
    return names["data"]


async def test_only_sampled_tokens_have_an_advantage(router, tmp_path):
    for reward, session in enumerate("ab"):
        for prompt in ("Q:", "Q: ok<|im_end|>A:"):
            await router.generate(prompt, session)
        await router.reward(reward, session_id=session, group_id="g")
    rows = await router.rows()
    for datum, row, sign in zip(await exported(router, tmp_path, "--no-normalize"), rows, (-1, 1), strict=True):
        inputs = {name: tensor.tolist() for name, tensor in datum.loss_fn_inputs.items()}
        assert (datum.model_input.to_ints(), inputs["target_tokens"]) == (row["tokens"][:-1], row["tokens"][1:])
        assert inputs["logprobs"] == pytest.approx(row["rollout_logp"][1:])
        assert inputs["advantages"] == [sign * bit / 2 for bit in row["loss_mask"][1:]]


async def test_an_image_is_a_chunk_as_long_as_its_tokens(rig, tmp_path):
    router = await rig.router(await rig.worker(images.model()))
    for session in "ab":
        await images.look_at(router, session, "red")
        await router.reward(1, session_id=session, group_id="g")
    datum, _ = await exported(router, tmp_path, "--processor", images.model())
    _, image, _ = datum.model_input.chunks
    assert (image.data, image.length) == (images.png("red"), IMAGE_LENGTH)
    assert datum.model_input.length == len(datum.loss_fn_inputs["target_tokens"].data)


async def test_what_a_datum_cannot_hold_is_refused(router, tmp_path):
    for session in "ab":
        await router.generate("Q:", session, return_routed_experts=True)
        await router.reward(1, session_id=session, group_id="g")
    with pytest.raises(RouterError, match="routed experts"):
        await exported(router, tmp_path, "--routed-experts")
