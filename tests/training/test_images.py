"""Images, from a prompt through the store to each format."""

import asyncio
import base64
import json

import pyarrow.parquet as pq
import pytest
import torch

from slime_router import Client, RouterError
from slime_router.cli import app
from tests.harness import images, models
from tests.harness.worker import IMAGE_LENGTH, IMAGE_TOKEN

pytestmark = [pytest.mark.sockets, pytest.mark.recent_transformers]

FILES = [images.png("red"), images.png("blue")]


@pytest.fixture
async def worker(rig):
    return await rig.worker(images.model())


@pytest.fixture
async def router(rig, worker, tmp_path):
    router = await rig.router(worker, data_dir=str(tmp_path / "data"))
    for reward, session in enumerate("ab"):
        await images.look_at(router, session, "red", "blue")
        await router.reward(reward, session_id=session, group_id="g")
    return router


@pytest.fixture
def export(router, tmp_path):
    async def export(*flags, name="out", source=("--url", router.url)):
        await asyncio.to_thread(app, ["export", *map(str, (*source, "--out", tmp_path / name, *flags))])
        return tmp_path / name

    return export


def first_line(path):
    return json.loads(path.read_text().splitlines()[0])


async def test_each_is_stored_once_for_as_long_as_a_rollout_has_it(router):
    async def stored():
        return await router.rollouts.store.read(lambda database: database.file.value("SELECT count(*) FROM images"))

    digests = (await router.rows())[0]["turns"][-1]["images"]
    await router.request("DELETE", "/sessions/a")
    with Client(router.url) as client:
        assert [await asyncio.to_thread(client.image, digest) for digest in digests] == FILES
    assert await stored() == 2
    await router.request("DELETE", "/sessions/b")
    assert (await stored(), (await router.get(f"/images/{digests[0]}")).status) == (0, 404)


async def test_they_outlive_a_change_in_the_number_of_shards(rig, router, worker, tmp_path):
    digest = (await router.rows())[0]["turns"][-1]["images"][0]
    await router.stop()
    shards = await rig.shards(worker, 3, data_dir=str(tmp_path / "data"))
    assert [(await shard.get(f"/images/{digest}")).content for shard in shards] == FILES[:1] * 3


async def test_formats_that_hold_the_files(export, tmp_path):
    for source in ({}, {"source": ("--data-dir", tmp_path / "data")}):
        assert list(map(base64.b64decode, first_line(await export(**source))["images"])) == FILES
    assert pq.read_table(await export("--format", "parquet"))["images"].to_pylist() == [FILES] * 2
    assert list(map(base64.b64decode, first_line(await export("--format", "trl"))["images"][1])) == FILES
    output, _ = torch.load(await export("--format", "verl", name="verl.pt"), weights_only=False)["samples"]
    assert [image.getpixel((0, 0)) for image in output["multi_modal_data"]["images"]] == [(255, 0, 0), (0, 0, 255)]


async def test_slime_gets_what_the_processor_makes_of_them(export):
    path = await export("--format", "slime", "--processor", images.model())
    [pixels] = torch.load(path, weights_only=False)["samples"][0]["multimodal_train_inputs"].values()
    assert pixels.mean((2, 3)).argmax(1).tolist() == [0, 2]
    with pytest.raises(RouterError, match=f"the worker made {2 * IMAGE_LENGTH} tokens.*the processor makes 6"):
        await export("--format", "slime", "--processor", models.with_processor(IMAGE_TOKEN, 3))


@pytest.mark.parametrize(
    ("flags", "advice"),
    [(["slime"], "--processor"), (["tinker", "--group-size", 2], "--processor"), (["verl"], r"\.pt")],
)
async def test_a_format_that_would_lose_them_is_refused(export, flags, advice):
    with pytest.raises(RouterError, match=advice):
        await export("--format", *flags)


async def test_media_that_the_store_lacks_stop_only_the_trainers_formats(router, export):
    await router.generate(f"{IMAGE_TOKEN}What?", "c", image_data="/only/on/the/worker.png")
    await router.reward(0, session_id="c", group_id="h")
    assert first_line(await export("--session-id", "c"))["images"] == [None]
    with pytest.raises(RouterError, match="the store has no image"):
        await export("--format", "trl", "--session-id", "c")
