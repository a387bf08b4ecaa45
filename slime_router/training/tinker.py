"""A row as a `Datum` of Tinker's API, for its `importance_sampling` and `ppo` losses."""

import base64
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from slime_router.core.errors import RouterError
from slime_router.core.sampling import Json
from slime_router.training.images import places_of
from slime_router.training.whole_rows import require_trainable

NO_PLACE_FOR = {
    "top_p_token_ids": "sampling masks",
    "routed_experts": "routed experts",
    "teacher_logp": "a teacher's logprobs",
}
IMAGE_FORMATS = {b"\x89PNG": "png", b"\xff\xd8": "jpeg"}


def datum(row: Json, images: Sequence[bytes], processor: Any) -> Json:
    """Position `i` of its input predicts `target_tokens[i]`."""
    require_trainable(row)
    for name, what in NO_PLACE_FOR.items():
        if row.get(name) is not None and len(row[name]):
            raise RouterError(f"trajectory {row['id']} has {what}, for which a Datum has no place")
    columns = {
        "target_tokens": ("int64", row["tokens"][1:]),
        "logprobs": ("float32", row["rollout_logp"][1:]),
        "advantages": ("float32", [row["advantage"] if bit else 0.0 for bit in row["loss_mask"][1:]]),
    }
    return {
        "model_input": {"chunks": _chunks(row, images, processor)},
        "loss_fn_inputs": {
            name: {"data": data, "dtype": dtype, "shape": [len(data)]} for name, (dtype, data) in columns.items()
        },
    }


def _chunks(row: Json, images: Sequence[bytes], processor: Any) -> list[Json]:
    places = set(places_of(getattr(processor, "image_token_id", None), row) if images else ())
    runs = groupby(enumerate(row["tokens"][:-1]), lambda placed: placed[0] in places)
    pieces = [(is_image, [token for _, token in run]) for is_image, run in runs]
    if sum(is_image for is_image, _ in pieces) != len(images):
        raise RouterError(f"a Datum needs each image as one run of tokens, and trajectory {row['id']} has it otherwise")
    files = iter(images)
    return [
        _image_chunk(next(files), len(tokens)) if is_image else {"type": "encoded_text", "tokens": tokens}
        for is_image, tokens in pieces
    ]


def _image_chunk(file: bytes, length: int) -> Json:
    name = next((name for start, name in IMAGE_FORMATS.items() if file.startswith(start)), None)
    if name is None:
        raise RouterError("a Datum can hold only PNG and JPEG images")
    return {"type": "image", "data": base64.b64encode(file).decode(), "format": name, "expected_tokens": length}
