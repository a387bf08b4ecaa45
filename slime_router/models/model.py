"""What the router needs of a model: its tokenizer, stop tokens and chat template. No weights are read."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from radix.encoder import PROBE, Encoder
from slime_router.core.errors import RouterError, one_line
from slime_router.core.layers import PLAIN, experts_top_k, layers_of
from slime_router.models.identity import shape_of

FILES = [
    "*config.json",
    "tokenizer*",
    "*.jinja",
    "chat_template.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
]
# For these classes SGLang takes the BOS from `add_bos_token`, whatever tokenizer.json says.
BOS_FROM_CONFIG = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizerFast")
# Without a config.json, the embedding table is taken to have up to this many rows more than there are tokens.
MOST_PADDING = 1024
# The keys of a config.json that name the tokens which stand for media.
PLACEHOLDERS = ("image_token_id", "image_token_index", "video_token_id", "video_token_index", "audio_token_id",
                "audio_token_index", "media_placeholder_token_id")  # fmt: skip


@dataclass(frozen=True)
class Model:
    name: str
    encoder: Encoder
    vocab_size: int
    embedding_rows: int  # A worker can sample any id below this, even one that the tokenizer lacks.
    stop_ids: frozenset[int]
    chat_template: str | None
    special_tokens: dict[str, str]
    response_template: dict[str, Any] | None
    tool_template: str | None = None  # For chats with tools, if the model has one of its own for those.
    sees_images: bool = False
    placeholder_ids: frozenset[int] = frozenset()  # The tokens that stand for an image, a video or a sound.
    layers: bytes = b""  # Its `Layers` as JSON, unless they are all plain attention.
    shape: dict[str, Any] = field(default_factory=dict)  # As an `Identity` has it.
    experts_top_k: int | None = None  # How many experts a token is routed to in each layer.


def _served_commit(name: str) -> str | None:
    """The commit whose files the hub serves. A mirror's listing can name a newer one, which it cannot serve."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(name, "config.json")).parent.name
    except EntryNotFoundError:
        return None  # A tokenizer without a model.


def model_folder(name: str, patterns: list[str] = FILES) -> Path:
    folder = Path(os.path.expanduser(name))
    if folder.is_dir():
        return folder
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():
            return Path(snapshot_download(name, revision=_served_commit(name), allow_patterns=patterns))
    except Exception as error:  # The hub's errors share no base class.
        raise RouterError(f"model {name!r} is not a folder and was not found on the hub: {one_line(error)}") from None


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    content: dict[str, Any] = json.loads(path.read_bytes())
    return content


def _tokenizer(folder: Path, settings: dict[str, Any], trust_remote_code: bool, rebuilt: bool) -> tokenizers.Tokenizer:
    if rebuilt or not (folder / "tokenizer.json").is_file():
        from transformers import AutoTokenizer

        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if not hasattr(loaded, "backend_tokenizer"):
            return _from_tiktoken(loaded)
        converted: tokenizers.Tokenizer = loaded.backend_tokenizer
        return converted
    # SGLang follows the file to the letter. AutoTokenizer rebuilds parts of it, and then splits some texts differently.
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for _, token in sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        if tokenizer.token_to_id(token["content"]) is None:
            tokenizer.add_tokens([tokenizers.AddedToken(**token)])
    return tokenizer


def _from_tiktoken(loaded: Any) -> tokenizers.Tokenizer:
    """Kimi's and Moonlight's tokenizers are Python classes around a tiktoken encoding."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    encoding = next((value for value in vars(loaded).values() if hasattr(value, "_mergeable_ranks")), None)
    if encoding is None:
        raise ValueError(f"transformers cannot turn its {type(loaded).__name__} into a tokenizer.json")
    converter = TikTokenConverter(pattern=encoding._pat_str, extra_special_tokens=[])
    converter.load_tiktoken_bpe = lambda file: encoding._mergeable_ranks
    tokenizer: tokenizers.Tokenizer = converter.converted()
    names = {token: name for name, token in encoding._special_tokens.items()}
    for token in range(tokenizer.get_vocab_size(), max(names, default=0) + 1):
        tokenizer.add_special_tokens([names.get(token, f"<|unused {token}|>")])
    probe = PROBE + "".join(list(names.values())[-1:])
    if tokenizer.encode(probe).ids != encoding.encode(probe, allowed_special="all"):
        raise ValueError(f"its {type(loaded).__name__} splits text in a way that a tokenizer.json cannot")
    return tokenizer


def _chat_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """The templates by name. A model with only one calls it `default`."""
    given = settings.get("chat_template") or _read_json(folder / "chat_template.json").get("chat_template")
    templates = {}
    if isinstance(given, list):
        templates = {entry["name"]: entry["template"] for entry in given}
    elif isinstance(given, str):
        templates = {"default": given}
    for name, file in (("default", "chat_template.jinja"), ("tool_use", "additional_chat_templates/tool_use.jinja")):
        if (folder / file).is_file():
            templates[name] = (folder / file).read_text(encoding="utf-8-sig")
    return templates


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    tokens = {}
    for key, value in settings.items():
        if key.endswith("_token") and isinstance(value, str):
            tokens[key] = value
        elif key.endswith("_token") and isinstance(value, dict):
            tokens[key] = value["content"]
    return tokens


def _bos_override(settings: dict[str, Any], special: dict[str, str]) -> str | None:
    if not (settings.get("tokenizer_class") or "").startswith(BOS_FROM_CONFIG):
        return None
    if settings.get("add_bos_token") is False:
        return ""
    return special.get("bos_token")


def code_files(trust_remote_code: bool) -> list[str]:
    if trust_remote_code:
        return ["*.py"]
    return []


def load_model(name: str, trust_remote_code: bool = False, *, rebuilt: bool = False) -> Model:
    """A `rebuilt` tokenizer is the one that transformers makes of the files, and that an image processor has."""
    folder = model_folder(name, FILES + code_files(trust_remote_code))
    try:
        settings = _read_json(folder / "tokenizer_config.json")
        config = _read_json(folder / "config.json")
        generation = _read_json(folder / "generation_config.json")
        tokenizer = _tokenizer(folder, settings, trust_remote_code, rebuilt)
        special = _special_tokens(settings)
        encoder = Encoder(tokenizer, _bos_override(settings, special))
    except Exception as error:  # `tokenizers` raises plain Exception.
        raise RouterError(f"cannot load the tokenizer of {name!r}: {one_line(error)}") from None

    config = (config.get("text_config") or {}) | {key: value for key, value in config.items() if value is not None}
    # SGLang also stops at Llama 3's end-of-message token.
    stop_ids = {tokenizer.token_to_id(special.get("eos_token", "")), tokenizer.token_to_id("<|eom_id|>")}
    for value in (config.get("eos_token_id"), generation.get("eos_token_id")):
        stop_ids.update(value if isinstance(value, list) else [value])
    templates, layers = _chat_templates(folder, settings), layers_of(config)
    return Model(
        name=name,
        encoder=encoder,
        vocab_size=config.get("vocab_size") or len(encoder.vocabulary.pieces),
        embedding_rows=config.get("vocab_size") or len(encoder.vocabulary.pieces) + MOST_PADDING,
        stop_ids=frozenset(token for token in stop_ids if token is not None),
        chat_template=templates.get("default"),
        special_tokens=special,
        response_template=settings.get("response_template"),
        tool_template=templates.get("tool_use"),
        sees_images="vision_config" in config,
        placeholder_ids=frozenset(config[name] for name in PLACEHOLDERS if isinstance(config.get(name), int)),
        layers=b"" if layers == PLAIN else msgspec.json.encode(layers),
        shape=shape_of(config),
        experts_top_k=experts_top_k(config),
    )
