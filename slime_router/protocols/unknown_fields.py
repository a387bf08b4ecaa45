"""Fields of a chat request that the router does not read.

APIs keep growing, and most of what they add tells a provider how to bill, store or cache. So such a field is ignored,
unless it is known to change what is sampled or returned.
"""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from slime_router.core.errors import BadParameter
from slime_router.core.stats import Stats

logger = logging.getLogger(__name__)

MAX_WARNINGS = 256
CANNOT_HONOUR = frozenset((
    # OpenAI's and Anthropic's.
    "audio", "background", "best_of", "container", "conversation", "echo", "function_call", "functions", "mcp_servers",
    "modalities", "prompt", "suffix", "web_search_options",
    # SGLang's and vLLM's.
    "allowed_token_ids", "bad_words", "beam_width", "chat_template", "documents", "guided_choice", "guided_grammar",
    "guided_json", "guided_regex", "kv_transfer_params", "ec_transfer_params", "logprob_token_ids", "extra_args",
    "prompt_logprob_token_ids", "length_penalty", "logits_processors", "max_new_tokens", "prompt_logprobs",
    "return_hidden_states", "structural_tag", "structured_outputs", "truncate_prompt_tokens",
    "use_beam_search",
    # What one of the protocols takes, and another does not.
    "frequency_penalty", "json_schema", "logit_bias", "logprobs", "max_completion_tokens", "max_output_tokens",
    "max_tokens", "messages", "min_p", "min_tokens", "n", "presence_penalty", "regex", "repetition_penalty",
    "response_format", "seed", "stop", "stop_sequences", "stop_token_ids", "tool_choice", "tools", "top_k",
    "top_logprobs",
))  # fmt: skip
READ_EVERYWHERE = ("return_routed_experts", "return_sampling_mask")
NO_EFFECT = {"best_of": 1, "n": 1, "modalities": ["text"], "length_penalty": 1, "repetition_penalty": 1}


class UnknownFields:
    def __init__(self, path: str, stats: Stats) -> None:
        self._path = path
        self._stats = stats
        self._warned: set[str] = set()

    def check(self, body: Mapping[str, Any], known: Collection[str]) -> None:
        unknown = [
            name
            for name, value in body.items()
            if name not in known and name not in READ_EVERYWHERE and value is not None
        ]
        for name in unknown:
            if name in CANNOT_HONOUR and body[name] and body[name] != NO_EFFECT.get(name):
                raise BadParameter(name, "is not supported")
        for name in unknown:
            self.ignore(f"the field {name!r:.80}")

    def ignore(self, what: str) -> None:
        self._stats["fields_ignored"].inc()
        if what not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(what)
            logger.warning("%s ignores %s", self._path, what)
