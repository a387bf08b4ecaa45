"""Model folders for tests. Tokenizers and templates are read from their makers' packages."""

import functools
import json
import shutil
import tempfile
import uuid
from importlib.util import find_spec
from pathlib import Path

import tokenizers
from filelock import FileLock

from slime_router.benchmarks.qwen import PATTERN as QWEN_PATTERN
from slime_router.core.config import SMALL_MODEL
from slime_router.models.model import load_model, model_folder
from slime_router.training.files import atomically

_scratch = tempfile.TemporaryDirectory(prefix="slime-router-models-")

_load = functools.cache(load_model)


def load(name, trust_remote_code=False, *, rebuilt=False):
    """Once in a process, however the arguments are spelled."""
    return _load(name, trust_remote_code, rebuilt=rebuilt)


def packaged(package, path):
    return Path(find_spec(package).submodule_search_locations[0]) / path


def template(name):
    return packaged("trl", f"chat_templates/{name}.jinja").read_text()


def _save(name, tokenizer, **settings):
    folder = Path(_scratch.name) / name
    folder.mkdir()
    if tokenizer:
        tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


@functools.cache
def smol():
    return str(model_folder(SMALL_MODEL))


@functools.cache
def letters():
    """One token for each byte, and an end token. The stored fixtures depend on these ids."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return _save("letters", tokenizer, eos_token="<end>")


@functools.cache
def mistral():
    """SentencePiece with a BOS and a dummy leading space, and without a tokenizer.json."""
    settings = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
    folder = _save("mistral", None, tokenizer_class="LlamaTokenizer", **settings)
    shutil.copy(packaged("mistral_common", "data/tokenizer.model.v1"), Path(folder) / "tokenizer.model")
    return folder


@functools.cache
def _qwen_json():
    """Converting it takes seconds, so it is kept beside the package that it comes from."""
    vocabulary = packaged("dashscope", "resources/qwen.tiktoken")
    converted = vocabulary.with_name("qwen-tokenizer.json")
    with FileLock(converted.with_suffix(".lock")):
        if not converted.exists():
            from transformers.convert_slow_tokenizer import TikTokenConverter

            converter = TikTokenConverter(vocab_file=str(vocabulary), pattern=QWEN_PATTERN, extra_special_tokens=[])
            with atomically(converted) as file:
                file.write(converter.converted().to_str().encode())
    return converted.read_text()


THINKING = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
DEEPSEEK_TOOLS = [
    f"<｜tool▁{part}▁{edge}｜>" for part in ("calls", "call", "outputs", "output") for edge in ("begin", "end")
]
# Each family's special tokens, its other added tokens, its BOS and its end token.
FAMILIES = {
    "qwen2_5": (["<|endoftext|>", "<|im_start|>", "<|im_end|>"], THINKING[2:4], None, "<|im_end|>"),
    "qwen3": (["<|endoftext|>", "<|im_start|>", "<|im_end|>"], THINKING, None, "<|im_end|>"),
    "glm4moe": (
        ["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"],
        [*THINKING, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
        None,
        "<|user|>",
    ),
    "deepseekv3": (
        ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"],
        ["<｜User｜>", "<｜Assistant｜>", "<｜tool▁sep｜>", *THINKING[:2], *DEEPSEEK_TOOLS],
        "<｜begin▁of▁sentence｜>",
        "<｜end▁of▁sentence｜>",
    ),
    "llama3_1": (
        ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|python_tag|>"],
        [],
        "<|begin_of_text|>",
        "<|eot_id|>",
    ),
}


@functools.cache
def family(name):
    """A real chat template. Only Qwen has its own vocabulary: the others' tokens are added to a stand-in."""
    if name == "smollm2":
        return smol()
    specials, added, bos, eos = FAMILIES[name]
    # Llama 3 splits line breaks as Qwen does.
    spec = _qwen_json() if name.startswith(("qwen", "llama")) else (Path(smol()) / "tokenizer.json").read_text()
    tokenizer = tokenizers.Tokenizer.from_str(spec)
    tokenizer.add_special_tokens(specials)
    tokenizer.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in added])
    if bos:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
    folder = _save(name, tokenizer, chat_template=template(name), eos_token=eos, **({"bos_token": bos} if bos else {}))
    if name == "glm4moe":
        stops = [tokenizer.token_to_id(token) for token in ("<|user|>", "<|observation|>")]
        (Path(folder) / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    return folder


def with_template(source, end_tokens=("<end>",), **config):
    """Any template, on the tokenizer of `letters`."""
    tokenizer = tokenizers.Tokenizer.from_file(str(Path(letters()) / "tokenizer.json"))
    tokenizer.add_special_tokens([*end_tokens, "<empty_output>"])
    folder = _save(uuid.uuid4().hex, tokenizer, chat_template=source, bos_token="<begin>", eos_token=end_tokens[0])
    ends = {"eos_token_id": [tokenizer.token_to_id(token) for token in end_tokens]}
    (Path(folder) / "config.json").write_text(json.dumps(config | ends))
    return folder


SEEING = """{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}\
{% if part.type == "text" %}{{ part.text }}{% else %}IMAGE{% endif %}{% endfor %}{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


@functools.cache
def with_processor(image_token, image_length):
    """A vision model's folder, whose real processor makes that many tokens of each image."""
    import transformers

    template = SEEING.replace("IMAGE", image_token)
    ends = ("<|im_end|>",)
    vocabulary = transformers.PreTrainedTokenizerFast.from_pretrained(with_template("", ends)).vocab
    config = {"model_type": "llava", "vision_config": {"depth": 1}, "image_token_index": vocabulary[image_token]}
    folder = with_template(template, ends, **config)
    size = {"height": 4, "width": 4 * image_length}
    images = transformers.CLIPImageProcessor(size=size, crop_size=size)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    options = {"patch_size": 4, "image_token": image_token, "chat_template": template}
    transformers.LlavaProcessor(images, tokenizer, **options).save_pretrained(folder)
    return folder
