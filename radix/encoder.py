"""Text to ids, exactly as a worker would."""

import re
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import fastokens
import msgspec
import tokenizers

from radix.spelling import CONTINUATION_BYTES, Vocabulary
from radix.turn import pack_ids

PROBE = "def f(x):\n\treturn x ==   1024  # naïve café, 你好 😀\r\n\n  It's 3.14159!  \n"


def _components(node: Any) -> Iterator[dict[str, Any]]:
    """Every step of a normalizer, pre-tokenizer or decoder in a `tokenizer.json`."""
    if isinstance(node, dict):
        yield node
        for key in ("normalizers", "pretokenizers", "decoders"):
            for child in node.get(key) or ():
                yield from _components(child)


def _remove_dummy_space(spec: dict[str, Any]) -> bool:
    """Stop a tokenizer from putting a space before a text. Says whether it did so."""
    found = False
    for step in (*_components(spec.get("normalizer")), *_components(spec.get("pre_tokenizer"))):
        if step["type"] == "Prepend":
            step.clear()
            step.update(type="Sequence", normalizers=[])
        elif step["type"] == "Metaspace" and step.get("prepend_scheme") != "never":
            step.pop("add_prefix_space", None)
            step["prepend_scheme"] = "never"
        elif step["type"] == "ByteLevel" and step.get("add_prefix_space"):
            step["add_prefix_space"] = False
        else:
            continue
        found = True
    return found


def _pieces(tokenizer: tokenizers.Tokenizer, spec: dict[str, Any]) -> list[bytes]:
    steps = (*_components(spec.get("decoder")), *_components(spec.get("pre_tokenizer")))
    byte_level = any(step["type"] == "ByteLevel" for step in steps)
    # Byte-level BPE writes printable bytes as themselves, and numbers the others from U+0100.
    unprintable = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    to_latin1 = {256 + index: byte for index, byte in enumerate(unprintable)}
    vocab = tokenizer.get_vocab(with_added_tokens=True)
    added = {token["id"] for token in spec["added_tokens"]}
    pieces = [b""] * (max(vocab.values()) + 1)
    for name, token in sorted(vocab.items(), key=itemgetter(1)):  # So that common tokens lie together in memory.
        if token in added:
            pieces[token] = name.encode()
        elif byte_level:
            pieces[token] = name.translate(to_latin1).encode("latin-1", errors="ignore")
        elif re.fullmatch("<0x[0-9A-F]{2}>", name):
            pieces[token] = bytes([int(name[3:5], 16)])
        else:
            pieces[token] = name.replace("▁", " ").encode()
    return pieces


def _digits_as_added_tokens(spec: dict[str, Any]) -> dict[str, Any] | None:
    """A tokenizer that agrees on ASCII and is ten times quicker, since a `Digits` step is slow in `fastokens`."""
    first, *rest = (spec.get("pre_tokenizer") or {}).get("pretokenizers") or [None]
    if first != {"type": "Digits", "individual_digits": True} or len(rest) != 1 or spec.get("normalizer"):
        return None
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    vocab, added = spec["model"]["vocab"], spec["added_tokens"]
    if rest[0].get("add_prefix_space", True) or any(token["normalized"] or token["single_word"] for token in added):
        return None
    digits = [flags | {"id": vocab[digit], "content": digit} for digit in "0123456789"]
    return spec | {"pre_tokenizer": rest[0], "added_tokens": added + digits}


def _fast_tokenizer(spec: dict[str, Any]) -> fastokens.Tokenizer | None:
    """None for the kinds that `fastokens` lacks, such as SentencePiece's."""
    try:
        return fastokens.Tokenizer.from_json_str(msgspec.json.encode(spec).decode())
    except ValueError:
        return None


class _Backend:
    """`fastokens`, with `tokenizers` for the models and the texts that it cannot do."""

    def __init__(self, spec: dict[str, Any]) -> None:
        self._exact = tokenizers.Tokenizer.from_str(msgspec.json.encode(spec).decode())
        self._fast = _fast_tokenizer(spec)
        for_ascii = _digits_as_added_tokens(spec)
        self._ascii = _fast_tokenizer(for_ascii) if for_ascii else None

    def _encode(self, fast: fastokens.Tokenizer | None, text: str) -> bytes:
        # The batch calls are the ones that release the GIL.
        if fast is not None:
            try:
                return bytes(fast.encode_batch_flat([text])[0])
            except ValueError:
                pass  # It refuses bytes that have no token; `tokenizers` drops them, as the worker does.
        return pack_ids(self._exact.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def encode(self, text: str) -> bytes:
        if self._ascii and text.isascii():
            return self._encode(self._ascii, text)
        return self._encode(self._fast, text)


class Encoder:
    """All ids come packed. `bos` overrides the post-processor: a token's text to put first, or `""` for none."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, bos: str | None = None) -> None:
        spec = msgspec.json.decode(tokenizer.to_str()) | {"truncation": None, "padding": None}
        self._whole = _Backend(spec)
        self._seam = self._whole  # For text that follows known tokens.
        dummy_space = _remove_dummy_space(spec)
        if dummy_space:
            self._seam = _Backend(spec)

        framed = tokenizer.encode("a")
        own = [index for index, added in enumerate(framed.special_tokens_mask) if not added]
        before, after = framed.ids[: own[0]], framed.ids[own[-1] + 1 :]
        if bos is not None:
            before = tokenizer.encode(bos, add_special_tokens=False).ids
        self._before, self._after = pack_ids(before), pack_ids(after)

        added = spec["added_tokens"]
        specials = [token["id"] for token in added if token["special"]]
        self.vocabulary = Vocabulary(_pieces(tokenizer, spec), specials, next(iter(before), None), dummy_space)
        names = sorted((token["content"] for token in added), key=len, reverse=True)
        self._added = re.compile("|".join(map(re.escape, names)) or "(?!)")
        self._cuts = {t["content"] for t in added if not (t["lstrip"] or t["single_word"] or t["normalized"])}
        self._byte_tokens = {piece[0]: token for token, piece in enumerate(self.vocabulary.pieces) if len(piece) == 1}

    def encode(self, text: str) -> bytes:
        """The start of a text, or a part that begins with a special token; without a BOS."""
        return self._whole.encode(text)

    def frame(self, ids: bytes) -> bytes:
        """Add what the worker adds around a whole text, without doubling a BOS."""
        if ids.startswith(self._before):
            return ids + self._after
        return self._before + ids + self._after

    def encode_prompt(self, text: str) -> bytes:
        return self.frame(self.encode(text))

    def encode_after(self, rest: bytes) -> bytes:
        """What follows known tokens: no BOS and no dummy space. It may begin by finishing their last character."""
        whole = rest.lstrip(CONTINUATION_BYTES)
        ids = pack_ids([self._byte_tokens[byte] for byte in rest[: len(rest) - len(whole)]])
        text = whole.decode()
        if self._seam is self._whole:
            return ids + self.encode(text)
        # After a special token the worker puts its dummy space again.
        special = self._added.search(text)
        cut = special.start() if special else len(text)
        return ids + self._seam.encode(text[:cut]) + self.encode(text[cut:])

    def split(self, text: str, least: int) -> list[str]:
        """Cut a text before special tokens, into parts of at least `least` that encode as the whole does."""
        parts, start = [], 0
        for found in self._added.finditer(text):
            if found.start() - start >= least and found.group() in self._cuts:
                parts.append(text[start : found.start()])
                start = found.start()
        return [*parts, text[start:]]


def as_encoder(tokenizer: Any) -> Encoder:
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if isinstance(backend, Encoder):
        return backend
    if not isinstance(backend, tokenizers.Tokenizer):
        raise TypeError(f"tokenizer must come from `transformers` or `tokenizers`, not be a {type(tokenizer).__name__}")
    return Encoder(backend)
