"""A prompt that is ready to be sent."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from msgspec.structs import replace

from radix.clock import seconds
from radix.pending import PendingTurn
from radix.tree import CachedTurn
from radix.turn import Path, unpack_ids
from slime_router.core.request import GenerationRequest
from slime_router.core.sampling import Json
from slime_router.fleet.policy import Place
from slime_router.fleet.routes import Affinity, Route
from slime_router.fleet.scheduler import Lease
from slime_router.fleet.worker import Worker
from slime_router.generate.output import Output
from slime_router.models.conversation import Conversation
from slime_router.models.ids import parse_ids
from slime_router.models.model import Model
from slime_router.rollouts.model import Rollout


@dataclass(slots=True)
class Prompt:
    """A prompt holds all that is needed of its ancestors, which may be deleted."""

    request: GenerationRequest  # With what its session and its chat imply.
    rollout: Rollout  # That gets the turn.
    episode: Rollout | None  # That it ends with. For a frozen model this is its session's, and otherwise the same.
    pending: PendingTurn
    model: Model
    ids: list[bytes]  # What the worker gets: pieces that join to what `spell_ids` writes.
    text: str | None = None  # Sent instead, when the worker's media processor must be the first to read it.
    conversation: Conversation | None = None
    continued: CachedTurn | None = None  # The turn that it goes on from, even if as a fork.
    cached_at: Place | None = None  # For a prompt without a parent: where its session last ran.
    cached_tokens: int = 0  # Of its new text, which an earlier prompt had too.
    known_experts: int = 0  # For how many positions the routed experts are recorded already,
    ancestors: Path = field(default_factory=list)  # and the turns that hold them.

    def lease(
        self, sampled: int, last: Route | None, avoid: Collection[Worker], suits: Callable[[Worker], bool] | None
    ) -> Lease:
        """A lease for an attempt that follows `sampled` tokens, and an attempt on the `last` route."""
        pending, parent = self.pending, self.pending.parent
        cached_at = Place(parent.turn.worker, parent.turn.rank) if parent else self.cached_at
        affinity = Affinity(
            rollout=self.rollout.session or str(self.rollout.id),
            parent=last.place if last else cached_at,
            first_prompt=None if parent else hash(pending.context),
            as_text=pending.prompt_text is not None,
            suits=suits,
            avoid=avoid,
        )
        has_begun, budget = bool(pending.tree.turns or sampled), self.request.sampling.budget
        length, parents_prompt = pending.length + sampled, parent.turn.start if parent and not last else 0
        return Lease(affinity, self.rollout.id, length, self._first_prompt, has_begun, budget, parents_prompt)

    def _first_prompt(self) -> bytes:
        pending = self.pending
        first = next(iter(pending.tree.turns.values()), None)
        if first is None and pending.parent is not None:  # It goes on from a finished rollout.
            first = pending.path()[0][0]
        return first.context if first else pending.context

    @property
    def gap(self) -> float | None:
        """The time since its rollout's last reply. None for a first turn, and for one that resumes an aborted reply."""
        last = next(reversed(self.pending.tree.turns.values()), None)
        if last is None or last.finish == "abort":
            return None
        return time.time() - seconds(last.id)

    def as_text(self) -> str:
        return self.model.encoder.vocabulary.decode(unpack_ids(parse_ids(b"".join(self.ids), 2**32)))

    def new_output(self, sampling_defaults: Json | None = None) -> Output:
        request = self.request
        if sampling_defaults:
            request = replace(request, sampling=request.sampling.with_defaults(sampling_defaults))
        parser = self.conversation.parser if self.conversation else None
        return Output(request, self.model, self.pending.length, parser, self.ids)
