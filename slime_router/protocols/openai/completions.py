"""`POST /v1/completions`."""

from collections import Counter
from typing import Any

from radix.spelling import spell_ids
from slime_router.core.errors import BadParameter
from slime_router.core.request import IdsPrompt, TextPrompt
from slime_router.core.sampling import Count, Json
from slime_router.generate.output import Output
from slime_router.protocols.base import Call, check_batch
from slime_router.protocols.chat import read_json
from slime_router.protocols.openai.base import OpenAIBody, OpenAIProtocol, OpenAIWriter, read_sampling
from slime_router.web.exchange import Exchange
from slime_router.web.json_body import convert

DEFAULT_MAX_TOKENS = 16  # OpenAI's.


class CompletionBody(OpenAIBody, kw_only=True):
    prompt: str | list[Any]
    logprobs: Count | None = None
    echo: bool | None = None
    best_of: int | None = None


class Completions(OpenAIProtocol):
    """OpenAI's text completions, recorded."""

    path = "/v1/completions"

    async def read(self, exchange: Exchange, body: bytes) -> Call:
        content = read_json(exchange, body)
        given = convert(content, CompletionBody, strict=False)
        if given.echo:
            raise BadParameter("echo", "is not supported")
        if given.best_of not in (None, 1, given.n):
            raise BadParameter("best_of", "is not supported")
        prompts = _listed(given.prompt)
        check_batch(len(prompts), self.config)
        sampling = read_sampling(content, given, given.max_tokens if "max_tokens" in content else DEFAULT_MAX_TOKENS)
        requests = [
            await self.request(exchange, content, given, read_prompt(one), sampling, given.logprobs) for one in prompts
        ]
        writer = CompletionWriter(self.head(given, "cmpl-", "text_completion"), given)
        return Call(requests, given.n or 1, writer, is_batch=prompts is given.prompt)


def _listed(prompt: str | list[Any]) -> list[Any]:
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int | float):
        return prompt
    return [prompt]


def read_prompt(given: Any) -> TextPrompt | IdsPrompt:
    if given and isinstance(given, str):
        return TextPrompt(given)
    if given and isinstance(given, list):
        return IdsPrompt(spell_ids(given).replace(b".0,", b","))
    raise BadParameter("prompt", "must be a text or a list of token ids, or a list of those, and not empty")


class CompletionWriter(OpenAIWriter):
    def __init__(self, head: Json, body: CompletionBody) -> None:
        super().__init__(head, body, body.logprobs)
        self._wants_logprobs = body.logprobs is not None
        self._chars_sent: Counter[int] = Counter()
        self._offsets: Counter[int] = Counter()

    def whole_choice(self, index: int, output: Output) -> Json:
        return self.streamed_choice(index, output)

    def streamed_choice(self, index: int, output: Output) -> Json:
        text = output.text[self._chars_sent[index] :]
        self._chars_sent[index] += len(text)
        choice: Json = {"index": index, "text": text, "logprobs": None, "finish_reason": None}
        if not self.has_begun(index):
            choice |= self.of_prompt(output)
        choice |= self.new_ids(index, output)
        if self._wants_logprobs:
            choice["logprobs"] = self._logprobs(index, output)
        if output.finish:
            choice["finish_reason"] = output.finish.type
        return choice

    def _logprobs(self, index: int, output: Output) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entry in self.new_logprobs(index, output):
            columns["tokens"].append(entry["token"])
            columns["token_logprobs"].append(entry["logprob"])
            columns["top_logprobs"].append({top["token"]: top["logprob"] for top in entry["top_logprobs"]})
            columns["text_offset"].append(self._offsets[index])
            self._offsets[index] += len(entry["token"])
        return columns
