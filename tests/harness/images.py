"""Images, and an episode that sees them."""

import base64
import io

from PIL import Image

from tests.harness import models
from tests.harness.worker import IMAGE_LENGTH, IMAGE_TOKEN


def model():
    return models.with_processor(IMAGE_TOKEN, IMAGE_LENGTH)


def png(colour):
    Image.new("RGB", (8, 8), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def url(colour):
    return "data:image/png;base64," + base64.b64encode(png(colour)).decode()


def question(colour, text="What?"):
    parts = [{"type": "image_url", "image_url": {"url": url(colour)}}, {"type": "text", "text": text}]
    return {"role": "user", "content": parts}


async def look_at(router, session, *colours):
    messages = []
    for colour in colours:
        messages.append(question(colour))
        reply = await router.post(f"/sessions/{session}/v1/chat/completions", {"messages": messages})
        messages.append(reply.ok["choices"][0]["message"])
