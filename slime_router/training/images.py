"""A row's images, in the forms that trainers take."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from slime_router.core.errors import RouterError, one_line
from slime_router.core.extras import require

# A processor gives these for its own text, which is not the row's.
ABOUT_THE_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


def digests_of(row: Mapping[str, Any]) -> list[str]:
    """A row's images, in order. A turn names all that its prompt has, so the last names the row's."""
    digests = list(row["turns"][-1].get("images") or ())
    for kind, colon, _ in (digest.partition(":") for digest in digests):
        if colon:
            raise RouterError(f"trajectory {row['id']} was sampled with {kind}, and the store keeps only images")
    return digests


def opened(files: Sequence[bytes]) -> list[Any]:
    require("PIL", "torch", "Reading images")
    from PIL import Image

    try:
        return [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
    except OSError as error:
        raise RouterError(f"an image cannot be read: {error}") from None


def load_processor(name: str, trust_remote_code: bool) -> Any:
    require("torch", "torch", "--processor")
    from transformers import AutoProcessor

    try:
        return AutoProcessor.from_pretrained(name, trust_remote_code=trust_remote_code)
    except (OSError, ValueError, ImportError) as error:
        raise RouterError(f"cannot load the processor of {name!r}: {one_line(error)}") from None


def train_inputs(processor: Any, row: Mapping[str, Any], files: Sequence[bytes]) -> dict[str, Any]:
    """The model's inputs beside the tokens, such as `pixel_values`."""
    if getattr(processor, "image_processor", None) is None:
        raise RouterError(f"trajectory {row['id']} has images, and the trainer's model has no processor for them")
    message = {"role": "user", "content": [{"type": "image"} for _ in files]}
    text = processor.apply_chat_template([message], tokenize=False)
    inputs = processor(text=[text], images=[opened(files)], return_tensors="pt")
    placeholder = getattr(processor, "image_token_id", None)
    theirs, ours = inputs["input_ids"][0].tolist().count(placeholder), len(places_of(placeholder, row))
    if theirs != ours:
        raise RouterError(
            f"the worker made {ours} tokens of the images of trajectory {row['id']}, and the processor makes {theirs}: "
            "give the two the same image settings"
        )
    return {name: value for name, value in inputs.items() if name not in ABOUT_THE_TEXT}


def places_of(placeholder: int | None, row: Mapping[str, Any]) -> list[int]:
    """The positions that stand for images. What the policy sampled does not, whatever its id."""
    sampled = {at for turn in row["turns"] for at in range(turn["start"], turn["end"])}
    return [at for at, token in enumerate(row["tokens"]) if token == placeholder and at not in sampled]
