"""What slime's and miles' settings mean for a session. One that cannot be honoured is refused."""

import logging
import os
import secrets
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import Any, cast

from slime_router.core.sampling import Json, Sampling
from slime_router.core.session_settings import SessionSetup
from slime_router.core.urls import url_of

logger = logging.getLogger(__name__)

SCALED = ("grpo", "gspo", "cispo")
CENTRED = (*SCALED, "reinforce_plus_plus_baseline")
# They shape only a reply's text, which an agent must get as its API promises.
NOT_FORCED = ("no_stop_trim", "skip_special_tokens", "spaces_between_special_tokens")
LAUNCH = secrets.token_hex(4)  # A trainer that is launched again counts its groups again.


class Misconfigured(BaseException):
    """No episode can go right. It is no `Exception`, since the trainers log those and try the next prompt for ever."""


def setting(args: Any, name: str) -> Any:
    value = getattr(args, f"slime_router_{name}", None)
    return os.environ.get(f"SLIME_ROUTER_{name.upper()}") if value is None else value


def trainers_router(args: Any) -> str:
    return url_of(args.sglang_router_ip.strip("[]"), args.sglang_router_port)


def router_url(args: Any) -> str:
    return str(setting(args, "url") or trainers_router(args))


def trainer_of(sample: Any) -> str:
    """The name of its package."""
    return type(sample).__module__.partition(".")[0]


def takes_baselines(args: Any) -> bool:
    return args.advantage_estimator in CENTRED and bool(args.rewards_normalization)


def refuse(args: Any, problem: str) -> Misconfigured:
    if ".generate_rollout_fully_async" in (getattr(args, "rollout_function_path", None) or ""):
        # Its rollouts have a thread of their own, whose end the trainer would not notice.
        logger.critical("slime-router: %s", problem)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    return Misconfigured(f"slime-router: {problem}")


def task_of(args: Any, sample: Any) -> Json:
    """The row of the trainer's data set, as far as the sample still has it, under the row's own names."""
    fields = {"input_key": "prompt", "label_key": "label", "metadata_key": "metadata"}
    return {getattr(args, flag, None) or name: getattr(sample, name, None) for flag, name in fields.items()}


def check(args: Any, sample: Any, others: Iterable[str] = ()) -> None:
    """Refuse settings under which this sample could not train, together with any `others` that the caller has found."""
    problems = [*_problems(args, sample), *others]
    if problems:
        raise refuse(args, "; ".join(problems))


def _problems(args: Any, sample: Any) -> Iterator[str]:
    def given(name: str) -> Any:
        return getattr(args, name, None)

    trainer = "miles" if trainer_of(sample) == "miles" else "slime"
    if takes_baselines(args) and not getattr(args, "custom_reward_post_process_path", True):
        hook = f"slime_router.integrations.{trainer}.group_baseline"
        yield f"add --custom-reward-post-process-path {hook}, or forks and failures would shift the baseline"
    if not getattr(args, "use_dynamic_batch_size", True):
        yield "add --use-dynamic-batch-size and --max-tokens-per-gpu, since a rollout that forks gives several samples"
    if given("use_dynamic_global_batch_size"):
        yield "leave out --use-dynamic-global-batch-size, which cannot count rollouts that give several samples"
    if given("use_rollout_indexer_replay"):
        yield "leave out --use-rollout-indexer-replay: the router does not record the indexer's choices"
    if getattr(sample, "adapter", None) is not None:
        yield "leave out --multi-lora-n-adapters: the plug-in trains one adapter"
    if given("use_score_centering") and args.rollout_top_p != 1:
        yield "set --rollout-top-p 1 with --use-score-centering: the router has no logprobs for a whole sampling mask"
    if setting(args, "teacher") and not (given("use_opd") and given("opd_type") == "sglang"):
        yield "add --use-opd --opd-type sglang, or the trainer would not use the teacher's logprobs"
    if setting(args, "teacher") and given("group_rm"):
        yield "leave out --group-rm with a teacher, which must have scored a rollout before the trainer takes it"
    reads_samples = given("partial_rollout") or given("dynamic_sampling_filter_path") or given("group_rm")
    if given("rollout_sample_hook_path") and (reads_samples or "fully_async" in (given("rollout_function_path") or "")):
        yield "leave out --rollout-sample-hook-path, after which the trainer cannot read a rollout of several samples"


def replays_masks(sample: Any, sampling: Json) -> bool:
    """miles does from the release on whose samples have a place for them. slime asks its own SGLang."""
    return hasattr(sample, "rollout_sampling_mask") and Sampling(sampling).truncation in ("top_k", "top_p")


def group_name(sample: Any) -> str | None:
    return None if sample.group_index is None else f"{LAUNCH}-{sample.group_index}"


def setup_for(args: Any, sample: Any, sampling: Json, evaluation: bool, *, is_second_try: bool) -> SessionSetup:
    """A second try has no group at the router, where the first has its place."""

    def for_training(name: str) -> Any:
        return not evaluation and getattr(args, name, None)

    setup = {
        "group_id": None if evaluation or is_second_try else group_name(sample),
        "train": not evaluation,
        "metadata": {"index": sample.index},
        "sampling_params": {name: one for name, one in sampling.items() if name not in NOT_FORCED and one is not None},
        "max_response_length": sampling.get("max_new_tokens"),
        "max_length": getattr(args, "eval_max_context_len" if evaluation else "rollout_max_context_len", None),
        "chat_template_kwargs": getattr(args, "apply_chat_template_kwargs", None),
        # An evaluation's data set may have a setting of its own for this.
        "templated_prompt": bool(evaluation or getattr(args, "apply_chat_template", False)),
        "adapter": _adapter(args, sample),
        "train_model": setting(args, "train_model"),
        "teacher": None if evaluation else setting(args, "teacher"),
        "return_routed_experts": bool(for_training("use_rollout_routing_replay")),
        "return_sampling_mask": not evaluation and replays_masks(sample, sampling),
        "top_logprobs_num": args.score_centering_top_k if for_training("use_score_centering") else None,
    }
    return cast(SessionSetup, {name: value for name, value in setup.items() if value is not None})


def _adapter(args: Any, sample: Any) -> str | None:
    if trainer_of(sample) != "miles":
        return None
    lora = import_module("miles.utils.lora")
    return str(lora.LORA_ADAPTER_NAME) if lora.lora_rollout_enabled(args) else None


def types_of(sample: Any) -> Any:
    """The trainer's module of samples."""
    return sys.modules[type(sample).__module__]
