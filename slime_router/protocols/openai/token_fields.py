"""The fields of vLLM's token dialect that more than one of its routes has."""

import base64
import io
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw, Struct

from slime_router.core.errors import BadParameter, RouterError
from slime_router.core.reply import Score
from slime_router.core.sampling import Json
from slime_router.generate.output import Output

REGEX_SYNTAX = set(r"\.^$*+?()[]{}|")


class StructuredOutputs(Struct):
    json: str | Json | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: str | None = None

    def grammars(self) -> Json:
        """Under the names of our sampling parameters."""
        schema = {"type": "object"} if self.json_object else self.json
        choices = ("".join("\\" * (char in REGEX_SYNTAX) + char for char in one) for one in self.choice or ())
        given = {
            "json_schema": msgspec.json.encode(schema).decode() if isinstance(schema, dict) else schema,
            "regex": self.regex or "|".join(choices),
            "ebnf": self.grammar,
            "structural_tag": self.structural_tag,
        }
        if not any(given.values()):
            raise BadParameter("structured_outputs", f"needs one of {', '.join(self.__struct_fields__)}")
        return {name: value for name, value in given.items() if value}


def prompt_ids(output: Output) -> list[int] | Raw:
    """As the model read them."""
    return output.prompt_ids or output.sent_ids


def prompt_logprobs(output: Output) -> list[Json | None] | None:
    """Each position has the prompt's own token and the likeliest, by id."""
    count = output.request.prompt_logprobs
    if count is None or not output.ids:
        return None
    ids = output.prompt_ids or msgspec.json.decode(output.sent_ids)
    if output.prompt_scores is None or len(output.prompt_scores) != len(ids) - 1:
        raise RouterError("the worker did not score every token of the prompt", 502)
    scored = zip(ids[1:], output.prompt_scores, strict=True)
    return [None, *(_candidates(output, token, score, count) for token, score in scored)]


def _candidates(output: Output, token: int, score: Score, count: int) -> Json:
    def entry(candidate: int, logprob: float | None, rank: int) -> Json:
        text = output.model.encoder.vocabulary.piece(candidate).decode(errors="replace")
        return {"logprob": logprob, "rank": rank, "decoded_token": text}

    candidates = {str(token): entry(token, score.logprob, score.rank or count + 1)}
    for rank, (logprob, candidate) in enumerate(score.likeliest[:count], 1):
        if candidate is not None:
            candidates[str(candidate)] = entry(candidate, logprob, rank)
    return candidates


def routed_experts(output: Output) -> str | None:
    """An `.npy` file in base64: for each position from the first that was asked for, each layer's experts."""
    start, top_k = output.request.experts_start, output.experts_top_k
    rows = (output.prompt_tokens or output.prompt_length) + len(output.ids) - 1 - (start or 0)
    if not output.experts or not top_k or rows <= 0 or len(output.experts) % (4 * rows * top_k):
        return None
    experts: Any = np.frombuffer(output.experts, "<i4").reshape(rows, -1, top_k)
    file = io.BytesIO()
    np.save(file, experts.astype(np.uint16))
    return base64.b64encode(file.getvalue()).decode()
