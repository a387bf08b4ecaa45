"""A model folder with Qwen's tokenizer, from the vocabulary that its makers ship in `dashscope`."""

import functools
import json
import tempfile
from importlib.util import find_spec
from pathlib import Path

from slime_router.core.errors import RouterError

PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


@functools.cache
def qwen_folder() -> tempfile.TemporaryDirectory[str]:
    """It lasts as long as the process."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    package = find_spec("dashscope")
    if package is None or package.origin is None:
        raise RouterError("this benchmark needs the bench extra, for Qwen's vocabulary")
    vocabulary = Path(package.origin).parent / "resources" / "qwen.tiktoken"
    tokenizer = TikTokenConverter(str(vocabulary), PATTERN, extra_special_tokens=SPECIALS).converted()
    folder = tempfile.TemporaryDirectory(prefix="qwen-")
    tokenizer.save(f"{folder.name}/tokenizer.json")
    settings = {"eos_token": SPECIALS[-1], "chat_template": CHAT_TEMPLATE}
    Path(folder.name, "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
