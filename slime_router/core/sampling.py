"""Sampling parameters. They have SGLang's names throughout the router."""

import hashlib
import secrets
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Json = dict[str, Any]
# What a logprob is of. `raw`: the model's own distribution. `tempered`: that after temperature, penalties and biases.
# `processed`: that after top-k, top-p and min-p as well.
LogprobsMode = Literal["raw", "tempered", "processed"]
Count = Annotated[int, Meta(ge=0)]
DEFAULT_BUDGET = 128
GREEDY_BELOW = 1e-6
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
GRAMMARS = ("json_schema", "regex", "ebnf", "structural_tag")
# With any of these, prompt + partial output is not sampled as the uninterrupted call would have been.
STATEFUL = (*GRAMMARS, "stop_regex", "frequency_penalty", "presence_penalty", "beam_width", "watermark")
BIASES = ("frequency_penalty", "presence_penalty", "logit_bias", "min_new_tokens")
TRUNCATIONS = {"top_k": (None, -1, 0), "top_p": (None, 1), "min_p": (None, 0)}  # Each with the values that turn it off.
Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]


class SamplingSchema(Struct):
    """The types of the sampling parameters that the router acts on. An engine judges the others."""

    max_new_tokens: Count | None = None
    min_new_tokens: Count | None = None
    n: Annotated[int, Meta(ge=1)] | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] | None = None
    stop_token_ids: list[int] | None = None
    temperature: float | None = None
    repetition_penalty: float | None = None
    skip_special_tokens: bool | None = None
    no_stop_trim: bool | None = None
    ignore_eos: bool | None = None


@dataclass(slots=True, frozen=True)
class Sampling:
    """Sampling parameters, under the names that a row's `sampling_params` has. Only those given are in `values`."""

    values: Json = field(default_factory=dict)

    @property
    def budget(self) -> int | None:
        """The most tokens to sample. None is as many as the context holds."""
        budget: int | None = self.values.get("max_new_tokens", DEFAULT_BUDGET)
        return budget

    @property
    def stops(self) -> list[str]:
        stop = self.values.get("stop") or []
        if isinstance(stop, str):
            return [stop]
        return [text for text in stop if text]

    @property
    def hides_specials(self) -> bool:
        return self.values.get("skip_special_tokens") is not False

    @property
    def trims_stop(self) -> bool:
        return not self.values.get("no_stop_trim")

    @property
    def has_grammar(self) -> bool:
        return any(self.values.get(name) for name in GRAMMARS)

    @property
    def is_stateful(self) -> bool:
        if self.values.get("repetition_penalty") not in (None, 1):
            return True
        return any(self.values.get(name) for name in STATEFUL)

    @property
    def temperature(self) -> float:
        """As it bears on logprobs, for which greedy sampling counts as 1."""
        temperature = self.values.get("temperature")
        if temperature is None or temperature < GREEDY_BELOW:
            return 1.0
        return float(temperature)

    def temperature_in(self, mode: LogprobsMode | None) -> float:
        """The one that logprobs of this mode are at."""
        return 1.0 if mode == "raw" else self.temperature

    @property
    def constraints(self) -> tuple[str, ...]:
        """As a turn's flags. Under each, the tokens were not drawn from a distribution that a trainer can compute."""
        temperature, flags = self.values.get("temperature"), []
        if self.has_grammar:
            flags.append("grammar")
        if (temperature is not None and temperature < GREEDY_BELOW) or self.values.get("top_k") == 1:
            flags.append("greedy")
        return tuple(flags)

    @property
    def bias(self) -> str | None:
        """The name of a parameter that shifts logits, which raw logprobs leave out."""
        if self.values.get("repetition_penalty") not in (None, 1):
            return "repetition_penalty"
        return next((name for name in BIASES if self.values.get(name)), None)

    @property
    def truncation(self) -> str | None:
        """The name of a parameter that cuts off unlikely tokens, which only processed logprobs take in."""
        return next((name for name, offs in TRUNCATIONS.items() if self.values.get(name) not in offs), None)

    @property
    def same_in_every_mode(self) -> bool:
        return not self.reshapes_logits and not self.truncation

    @property
    def reshapes_logits(self) -> bool:
        """Then raw logprobs are not those of the distribution that is sampled."""
        return self.temperature != 1 or bool(self.bias)

    def for_sibling(self, number: int) -> "Sampling":
        """Choices, and members of a group, that were given one seed would all be the same reply."""
        seed = self.values.get("sampling_seed")
        if seed is None or not number:
            return self
        digest = hashlib.sha256(f"{seed} {number}".encode()).digest()
        return Sampling(self.values | {"sampling_seed": int.from_bytes(digest[:4]) // 2})

    def stops_at(self, token: int, end_tokens: frozenset[int]) -> bool:
        if self.values.get("ignore_eos"):
            return False
        return token in end_tokens or token in (self.values.get("stop_token_ids") or ())

    def with_defaults(self, defaults: Json) -> "Sampling":
        return Sampling(self.values | {name: one for name, one in defaults.items() if self.values.get(name) is None})

    def forced(self, values: Json) -> "Sampling":
        """Under a session's parameters. Its `max_new_tokens` is a cap, and its `stop` is added to the request's."""
        merged = self.values | values
        budgets = [one for one in (self.values.get("max_new_tokens"), values.get("max_new_tokens")) if one is not None]
        if budgets:
            merged["max_new_tokens"] = min(budgets)
        if self.stops and "stop" in values:
            merged["stop"] = list(dict.fromkeys([*self.stops, *Sampling(values).stops]))
        return Sampling(merged)

    def within(self, room: int) -> "Sampling":
        if self.budget is None or self.budget <= room:
            return self
        values = self.values | {"max_new_tokens": room}
        if values.get("min_new_tokens"):
            values["min_new_tokens"] = min(values["min_new_tokens"], room)
        return Sampling(values)

    def after(self, sampled: int) -> "Sampling":
        """What is left to do once some tokens have been sampled."""
        values = dict(self.values)
        if self.budget is not None:
            values["max_new_tokens"] = self.budget - sampled
        if values.get("min_new_tokens"):
            values["min_new_tokens"] = max(values["min_new_tokens"] - sampled, 0)
        return Sampling(values)


def random_seed() -> int:
    return secrets.randbits(31)
