"""`POST /inference/v1/generate`, vLLM's token route."""

import hashlib
from collections import Counter
from itertools import groupby
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct, structs

from slime_router.core.errors import BadParameter
from slime_router.core.reply import TOP_P
from slime_router.core.request import FEATURES, GenerationRequest
from slime_router.core.sampling import Count, Json
from slime_router.fleet.worker import Worker
from slime_router.generate.output import Output
from slime_router.protocols.base import Call, with_numbers
from slime_router.protocols.chat import read_json
from slime_router.protocols.openai import token_fields
from slime_router.protocols.openai.base import OpenAIBody, OpenAIProtocol, OpenAIWriter, read_sampling
from slime_router.protocols.openai.completions import read_prompt
from slime_router.web.exchange import Exchange
from slime_router.web.json_body import convert

OWN_FIELDS = ("token_ids", "sampling_params", "content_parts", FEATURES, "output_mode", "token_offsets")
RENAMED = {"request_id": "rid", "include_stop_str_in_output": "no_stop_trim"}


class MediaPart(Struct):
    type: Literal["image_url", "audio_url", "video_url"]
    url: str


class Envelope(Struct):
    token_ids: list[Any]
    sampling_params: Json = {}
    content_parts: list[MediaPart] | None = None
    features: Json | None = None
    output_mode: Literal["tokens", "text"] = "tokens"


class TokensBody(OpenAIBody, kw_only=True):
    """With the sampling parameters beside the other fields, as OpenAI's routes have them."""

    logprobs: Count | None = None
    routed_experts_prompt_start: Count = 0
    # These are about the reply's form, which the request's other fields settle.
    output_kind: Any = None
    detokenize: bool = True
    spaces_between_special_tokens: bool = True

    @property
    def wants_ids(self) -> bool:
        return True


class VllmGenerate(OpenAIProtocol):
    """vLLM's token route, recorded, in front of any engine."""

    path = "/inference/v1/generate"
    api = "vLLM"

    async def read(self, exchange: Exchange, body: bytes) -> Call:
        content = read_json(exchange, body)
        envelope = convert(content, Envelope, strict=False)
        if not envelope.token_ids:
            raise BadParameter("token_ids", "is empty")
        fields = {name: value for name, value in content.items() if name not in OWN_FIELDS} | envelope.sampling_params
        fields = with_numbers({RENAMED.get(name, name): value for name, value in fields.items()})
        given = convert(fields, TokensBody, strict=False)
        sampling = read_sampling(fields, given, given.max_tokens)
        request = await self.request(exchange, fields, given, read_prompt(envelope.token_ids), sampling, given.logprobs)
        workers = self.pipeline.models.named(request.caller.model).fleet.live()
        request = _with_replay(_with_media(request, envelope), given, workers)
        head = self.head(given, "", "")
        head = {"request_id": request.rid, "model": head["model"], "created": head["created"]}
        return Call([request], given.n or 1, TokensWriter(head, given, with_text=envelope.output_mode == "text"))


def _with_media(request: GenerationRequest, envelope: Envelope) -> GenerationRequest:
    if envelope.features:
        features = msgspec.json.encode(envelope.features)
        media = (f"{FEATURES}:{hashlib.sha256(features).hexdigest()}",)
        return structs.replace(request, extras=request.extras | {FEATURES: Raw(features)}, media=media)
    urls: dict[str, list[str]] = {}
    for part in envelope.content_parts or ():
        urls.setdefault(part.type.replace("_url", "_data"), []).append(part.url)
    return structs.replace(
        request, extras=request.extras | {name: Raw(msgspec.json.encode(some)) for name, some in urls.items()}
    )


def _with_replay(request: GenerationRequest, given: TokensBody, workers: list[Worker]) -> GenerationRequest:
    """This route has no field that asks for masks or experts. A server that was started for them returns them."""
    if request.is_scoring or not workers:
        return request
    if request.experts_start is not None or all(worker.config.returns_routed_experts for worker in workers):
        request = structs.replace(request, experts_start=given.routed_experts_prompt_start)
    if all(worker.config.returns_sampling_mask for worker in workers):
        request = structs.replace(request, sampling_mask=True)
    return request


class TokensWriter(OpenAIWriter):
    def __init__(self, head: Json, body: TokensBody, *, with_text: bool) -> None:
        super().__init__(head, body, body.logprobs)
        self._wants_logprobs = body.logprobs is not None
        self._with_text = with_text
        self._tokens_sent: Counter[int] = Counter()
        self._chars_sent: Counter[int] = Counter()

    def of_call(self, output: Output) -> Json:
        fields = self.of_prompt(output)
        if self._returns_ids and output.request.media:
            fields["mm_placeholders"] = output.media_places or _image_places(output)
        return fields

    def whole_choice(self, index: int, output: Output) -> Json:
        return self.streamed_choice(index, output)

    def streamed_choice(self, index: int, output: Output) -> Json:
        sent, self._tokens_sent[index] = self._tokens_sent[index], len(output.ids)
        choice = {"index": index, "token_ids": output.ids[sent:], "logprobs": None, "finish_reason": None}
        choice |= self.new_ids(index, output)
        if self._wants_logprobs:
            choice["logprobs"] = {"content": self.new_logprobs(index, output)}
        if self._with_text:
            choice["text"] = text = output.text[self._chars_sent[index] :]
            self._chars_sent[index] += len(text)
        if output.finish:
            masks = output.whole_column(TOP_P)
            choice |= {
                "finish_reason": output.finish.type,
                "stop_reason": None if output.finish.matched in output.model.stop_ids else output.finish.matched,
                "sampling_mask": masks and masks[sent:],
                "routed_experts": token_fields.routed_experts(output),
                "weight_versions": output.spans,
            }
        return choice

    def described(self, output: Output, logprob: float | None, token: int | None) -> Json:
        """vLLM names a token by `token_id` from 0.32 on. Clients that were written before that read `token`."""
        return {"token_id": token, "token": f"token_id:{token}", "logprob": logprob}


def _image_places(output: Output) -> Json | None:
    """Find each image in the prompt, as a run of the placeholder token that the model's config names.

    Return None if the request has other media, or if there are not as many runs as images.
    """
    image_count = len(output.request.media_urls("image_data"))
    has_other_media = len(output.request.media) != image_count
    if has_other_media:
        return None
    places, offset = [], 0
    for token, run in groupby(output.prompt_ids or []):
        length = len(list(run))
        if token in output.model.placeholder_ids:
            places.append({"offset": offset, "length": length})
        offset += length
    return {"image": places} if len(places) == image_count else None
