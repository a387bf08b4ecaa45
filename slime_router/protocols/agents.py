"""What an agent may ask of a worker. It may be running code that the model wrote, so it gets generation and no more."""

from slime_router.core.errors import RouterError
from slime_router.core.request import MEDIA, SALTS, GenerationRequest

# SGLang has fields that run code, and fields that name another host to connect to. So those that are safe are listed.
SAFE_FIELDS = (*SALTS, *MEDIA, "modalities", "logprob_start_len", "token_ids_logprob", "routed_experts_start_len",
               "sampling_logprobs_mode", "require_reasoning", "priority", "log_metrics")  # fmt: skip


def only_for_admin(what: str) -> RouterError:
    return RouterError(f"{what} needs the router's --admin-key: an agent may only generate recorded turns", 403)


def check_agents_request(request: GenerationRequest) -> None:
    for name in request.extras:
        if name not in SAFE_FIELDS and not name.startswith("return_"):
            raise only_for_admin(f"the field {name!r:.80}")
