"""A vision model on real SGLang."""

import base64
import io
import os

import pytest
from PIL import Image

from slime_router.cli import launch
from tests.harness.real import SGLANG

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(1200)]


def question(colour):
    file = io.BytesIO()
    Image.new("RGB", (512, 32), colour).save(file, "PNG")
    image = {"url": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()}
    parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What color is this image?"}]
    return {"role": "user", "content": parts}


async def test_two_turns_with_images_train_every_sampled_token(rig):
    environment = os.environ | {"SGLANG_CPU_MODEL": "HuggingFaceTB/SmolVLM-256M-Instruct"}
    with launch.Process([SGLANG, "serve", "--skip-server-warmup"], env=environment) as server:
        router = rig.http((await rig.router(worker_urls=(server.wait().url,), hf_checkpoint=None)).url)
        await router.open("s", train_constrained=True)
        messages, sampled = [], 0
        for colour in ("red", "blue"):
            messages.append(question(colour))
            body = {"messages": messages, "max_tokens": 12, "temperature": 0}
            reply = (await router.post("/sessions/s/v1/chat/completions", body)).ok
            messages.append(reply["choices"][0]["message"])
            sampled += reply["usage"]["completion_tokens"]
        [row] = await router.rows()
    assert "red" in messages[1]["content"].lower()
    assert (sum(row["loss_mask"]), [len(turn["images"]) for turn in row["turns"]]) == (sampled, [1, 2])
    assert row["turns"][1]["start"] == reply["usage"]["prompt_tokens"] > 600
