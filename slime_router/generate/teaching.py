"""Having a teacher score the turns of the rollouts that name one.

A turn is scored as soon as it has ended, and the teacher finds all before it in its cache. vLLM reads no cache when it
scores, so it is asked only once the rollout has finished: for a whole branch at a time.
"""

import asyncio
import logging
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from radix.spelling import spell_packed
from radix.trajectory import flatten
from radix.turn import Turn, pack_ids
from slime_router.core.errors import BadParameter, RouterError
from slime_router.core.reply import MINUS_INFINITY, Score
from slime_router.core.request import PROBE_PREFIX, GenerationRequest, IdsPrompt, new_rid
from slime_router.core.sampling import Sampling
from slime_router.generate.frozen import FrozenModel, Models
from slime_router.generate.loop import Generation, InFlight
from slime_router.models.model import Model
from slime_router.rollouts.cache import Pins
from slime_router.rollouts.model import Rollout, State, TurnScores
from slime_router.rollouts.records import ScoresRecord
from slime_router.rollouts.rollouts import Rollouts

logger = logging.getLogger(__name__)

ROLLOUTS_AT_ONCE = 256  # For each teacher.
RETRY_SECONDS = 1
ONE_TOKEN = Sampling({"max_new_tokens": 1})


@dataclass
class Line:
    """The rollouts that wait for one teacher. All are in the store, which bounds them."""

    waiting: dict[int, None] = field(default_factory=dict)
    being_scored: set[int] = field(default_factory=set)
    problem: str | None = None


class Teaching:
    def __init__(self, rollouts: Rollouts, models: Models) -> None:
        self._rollouts = rollouts
        self._models = models
        self._lines: dict[str, Line] = defaultdict(Line)
        self._alike: dict[str, Model] = {}  # By teacher, the model that was found to have the policy's vocabulary.

    async def start(self) -> None:
        for rollout, teacher in await self._rollouts.store.read(lambda database: database.with_teachers()):
            self._add(teacher, rollout)

    def waiting(self, teacher: str) -> int:
        line = self._lines[teacher]
        return len(line.waiting.keys() | line.being_scored)

    def require(self, name: str, top_k: int = 0) -> FrozenModel:
        """Raises unless that model can teach the policy."""
        teacher = self._models.frozen.get(name)
        if teacher is None:
            raise BadParameter("teacher", f"is no frozen model: register a worker with the frozen_model {name!r:.80}")
        if not teacher.served.is_loaded:
            raise RouterError(f"no worker of the teacher {name!r} has answered yet: GET /workers shows them", 503)
        engines = [worker.engine for worker in teacher.served.fleet.workers.values() if worker.identified]
        if engines and not any(engine.scores_prompts for engine in engines):
            raise BadParameter("teacher", "needs SGLang over HTTP, or vLLM: no other engine scores a prompt")
        most = min((engine.config.extras.get("max_logprobs", top_k) for engine in engines), default=top_k)
        if 0 <= most < top_k:
            raise BadParameter("teacher_top_k", f"is over the {most} that its workers give: raise their --max-logprobs")
        theirs, ours = teacher.served.model, self._models.policy.model
        if self._alike.get(name) is not theirs:
            _require_vocabulary(theirs, ours)
        self._alike[name] = theirs
        return teacher

    def follow(self, rollout: Rollout) -> None:
        """Take note of a rollout that has changed."""
        if rollout.setup.teacher and rollout.unscored:
            self._add(rollout.setup.teacher, rollout.id)

    def _add(self, teacher: str, rollout: int) -> None:
        self._lines[teacher].waiting[rollout] = None
        self._begin_some(teacher)

    def _begin_some(self, teacher: str) -> None:
        line = self._lines[teacher]
        while len(line.being_scored) < ROLLOUTS_AT_ONCE:
            rollout = next((one for one in line.waiting if one not in line.being_scored), None)
            if rollout is None:
                return
            del line.waiting[rollout]
            line.being_scored.add(rollout)
            self._models.policy.fleet.network.background.spawn(self._take(teacher, rollout))

    async def _take(self, teacher: str, rollout_id: int) -> None:
        line = self._lines[teacher]
        try:
            async with self._rollouts.hold(rollout_id) as rollout:
                while rollout and await self._score_some(self.require(teacher), rollout):
                    line.problem = None
        except RouterError as error:
            if line.problem is None:
                logger.warning("rollouts wait for the teacher %r: %s", teacher, error)
                self._models.policy.fleet.events.add("down", f"Rollouts wait for the teacher {teacher}: {error}")
            line.problem = str(error)
            line.waiting[rollout_id] = None
            await asyncio.sleep(RETRY_SECONDS)
        finally:
            line.being_scored.remove(rollout_id)
        self._begin_some(teacher)

    async def _score_some(self, teacher: FrozenModel, rollout: Rollout) -> bool:
        """One request, for the newest turn that needs it and those before it. False if there is nothing to do now."""
        has_cache = all(worker.engine.scores_from_cache for worker in teacher.served.fleet.live())
        unscored = rollout.unscored
        if not unscored or not (has_cache or rollout.finished):
            return False
        path = rollout.path_to(rollout.turns[max(unscored)])
        needed = _needed_tokens(rollout)
        turns = [
            (turn, kept) for turn, kept in path if turn.id in unscored and kept >= needed.get(turn.id, turn.length)
        ]
        ids, first = flatten(path).ids, turns[0][0].start
        request = GenerationRequest(
            IdsPrompt(spell_packed(ids.tobytes())),
            ONE_TOKEN,
            new_rid(PROBE_PREFIX),
            session=str(rollout.labels.group_id or rollout.id),  # A group shares its prompt, so it shares a worker.
            prompt_logprobs=rollout.setup.teacher_top_k,
            scores_after=first - 1,
            is_scoring=True,
        )
        generation = Generation(request, teacher, InFlight())
        try:
            await generation.run(Pins(self._rollouts.cache))
        except RouterError as error:
            if error.status != 400:
                raise
            await self._give_up_on(rollout, path[-1][0], error)  # It may yet take the shorter prompts before.
            return True
        scores = generation.output.prompt_scores or []
        if len(scores) < len(ids) - first:
            raise RouterError("its worker did not score every token", 502)
        vocab_size = len(self._rollouts.forest.vocabulary.pieces)
        for turn, kept in turns:
            start = len(scores) - (len(ids) - turn.start)
            own = scores[start : start + kept]
            await self._commit(rollout, turn, _packed(own, rollout.setup.teacher_top_k, vocab_size))
        return True

    async def _give_up_on(self, rollout: Rollout, turn: Turn, error: RouterError) -> None:
        logger.warning("session=%r: a turn will not train, since the teacher refused it: %s", rollout.session, error)
        self._rollouts.stats["tokens_masked"].labels("refused_by_teacher").inc(turn.length)
        await self._commit(rollout, turn, TurnScores())

    async def _commit(self, rollout: Rollout, turn: Turn, scores: TurnScores) -> None:
        async with self._rollouts.deciding(rollout):
            if rollout.state is not State.DELETED:
                await self._rollouts.commit(rollout, ScoresRecord(turn.id, scores))


def _require_vocabulary(teacher: Model, policy: Model) -> None:
    """The teacher may have more tokens, after all of the policy's."""
    theirs, ours = teacher.encoder.vocabulary.pieces, policy.encoder.vocabulary.pieces
    if theirs[: len(ours)] == ours:
        return
    token = next(token for token, piece in enumerate(ours) if theirs[token : token + 1] != (piece,))
    there = repr(theirs[token].decode(errors="replace")) if token < len(theirs) else "missing"
    difference = f"token {token} is {ours[token].decode(errors='replace')!r} for the policy, and {there} for it"
    raise BadParameter("teacher", f"has the vocabulary of {teacher.name}, and not that of {policy.name}: {difference}")


def _needed_tokens(rollout: Rollout) -> dict[int, int]:
    """For each turn that ends no row, how many of its tokens any row has. A hidden tail may be in none."""
    needed = {turn.parent: 0 for turn in rollout.turns.values() if turn.link == "whole"}
    for turn in rollout.turns.values():
        if turn.parent in needed:
            needed[turn.parent] = max(needed[turn.parent], turn.kept)
    return needed


def _packed(scores: list[Score], width: int, vocab_size: int) -> TurnScores:
    """A logprob that a worker writes as null is minus infinity. Tokens that the policy lacks are left out."""

    def floats(values: list[float | None]) -> bytes:
        return np.array([MINUS_INFINITY if value is None else value for value in values], "<f4").tobytes()

    known = ([pair for pair in score.likeliest if (pair[1] or 0) < vocab_size] for score in scores)
    likeliest = [pair for pairs in known for pair in [*pairs, *[(None, 0)] * width][:width]]
    return TurnScores(
        floats([score.logprob for score in scores]),
        pack_ids([token or 0 for _, token in likeliest]),
        floats([logprob for logprob, _ in likeliest]),
    )
