"""Running an agent for one of slime's or miles' samples, to its end or to the end of a step."""

import asyncio
import copy
import logging
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import httpx

from slime_router.core.errors import RouterError
from slime_router.core.sampling import Json
from slime_router.integrations import samples, settings
from slime_router.integrations.branches import BranchMaker, TrainerCall
from slime_router.integrations.connection import NO_ROW, RouterConnection, connection
from slime_router.integrations.playing import TrainersEpisode, roles_from
from slime_router.integrations.samples import REPORTED, SESSION, TAKES_LOWEST, Branches, Peers
from slime_router.integrations.settings import setting
from slime_router.runner.episode import Result

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.05


# By session. Each ends when the trainer takes up its sample again, or lets go of it.
_suspended: dict[str, tuple["SampleEpisode", Callable[[], object]]] = {}


async def play(call: TrainerCall, sample: Any) -> Any:
    if isinstance(sample, list):
        sample = sample[0]  # One that failed, in a group that was kept for the next step.
    peers = Peers.of(sample)
    episode = await _take_up(sample) or await SampleEpisode(call, sample).begin()
    try:
        while not episode.agent.done() and not getattr(call.state(), "aborted", False):
            await asyncio.wait([episode.agent], timeout=POLL_SECONDS)
            await episode.follow_workers()
    except BaseException:
        episode.give_up()
        raise
    if episode.agent.done():
        return peers.add(await episode.samples())
    samples.set_status(sample, "aborted")
    if getattr(call.args, "partial_rollout", False):
        await _set_aside(episode, sample)
    else:
        await episode.give_up()
    return sample


async def _set_aside(episode: "SampleEpisode", sample: Any) -> None:
    """The agent lives on. To it, the training step is one slow reply."""
    await episode.played.suspend(True)
    episode.was_suspended = True
    sample.response, sample.response_length = "...", 1  # slime keeps only samples that have begun.
    finalizer = weakref.finalize(sample, _let_go, asyncio.get_running_loop(), episode.session)
    _suspended[episode.session] = episode, finalizer.detach


def _let_go(loop: asyncio.AbstractEventLoop, session: str) -> None:
    episode, _ = _suspended.pop(session, (None, None))
    if episode:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(episode.give_up)


async def _take_up(sample: Any) -> "SampleEpisode | None":
    if sample.metadata.get(SESSION) not in _suspended:
        return None
    episode, hold_on = _suspended.pop(sample.metadata[SESSION])
    hold_on()
    episode.sample.metadata |= sample.metadata
    await episode.played.suspend(False)
    return episode


class SampleEpisode:
    agent: asyncio.Future[Result]
    _ending: ClassVar[set[asyncio.Future[None]]] = set()

    def __init__(self, call: TrainerCall, sample: Any) -> None:
        args, is_second_try = call.args, SESSION in sample.metadata
        if not call.evaluation:
            settings.check(args, sample)
        self.router = connection(settings.router_url(args), setting(args, "admin_key"))
        setup = settings.setup_for(args, sample, call.sampling, call.evaluation, is_second_try=is_second_try)
        try:
            self.played = TrainersEpisode(self.router, roles_from(partial(setting, args)), setup)
        except RouterError as error:
            raise settings.refuse(args, f"{error} (see slime_router_agent, or SLIME_ROUTER_AGENT)") from None
        self.session = sample.metadata[SESSION] = self.played.session
        self.was_suspended = False
        self._ended_with: Json = {}
        sample.metadata.pop(REPORTED, None)
        sample.metadata.pop(TAKES_LOWEST, None)
        sample.reward, sample.remove_sample = None, False
        self.sample = copy.copy(sample)  # So that only the trainer holds its own.
        self._call = call
        self._args = call.args
        self._has_teacher = not call.evaluation and bool(setting(call.args, "teacher"))
        self._maker = BranchMaker(call, self.router, sample)

    async def begin(self) -> "SampleEpisode":
        args, sample = self._args, self.sample
        try:
            await self.follow_workers()
            await self.played.open()
        except RouterError as error:
            if error.status >= 500:
                raise
            advice = "if that is the trainer's own router, name this one as slime_router_url"
            raise settings.refuse(args, f"{self.router.client.url} opened no session ({error}): {advice}") from None
        await self._compare_templates()
        task_id = sample.index if sample.group_index is None else sample.group_index
        self.agent = asyncio.ensure_future(self.played.play(sample.prompt, settings.task_of(args, sample), task_id))
        return self

    async def _compare_templates(self) -> None:
        path = getattr(self._args, "chat_template_path", None)
        if path:
            theirs = await asyncio.to_thread(Path(path).read_text, "utf-8-sig")
            if (await self.router.client.request("GET", "/chat_template"))["chat_template"].strip() != theirs.strip():
                raise settings.refuse(
                    self._args, f"start the router with --chat-template {path}, as the trainer has it"
                )

    async def follow_workers(self) -> None:
        await follow_trainers_workers(self.router, self._args)

    def give_up(self) -> asyncio.Future[None]:
        """Deleting the session ends its key, should the agent be a process that goes on."""

        async def delete() -> None:
            try:
                await self.router.client.delete_session(self.session)
            except (RouterError, httpx.TransportError) as error:
                logger.warning("session %s was not deleted: %r", self.session, error)

        self.agent.cancel()
        deleting = asyncio.ensure_future(delete())
        self._ending.add(deleting)
        deleting.add_done_callback(self._ending.discard)
        return deleting

    async def samples(self) -> Branches:
        """Once the agent has returned, or raised."""
        branches = await self._samples()
        if self._has_teacher and self._ended_with:
            await self.router.end(self.session, **self._ended_with)
        return branches

    async def _end(self, fields: Json) -> Json:
        """With a teacher, the store must keep the rollout until we have its scored rows."""
        self._ended_with = fields
        return await self.router.end(self.session, delivered=not self._has_teacher, **fields)

    async def _samples(self) -> Branches:
        result, metadata, reward = self.agent.result(), self.sample.metadata, None
        if result.failure:
            await self._end(NO_ROW)
            return self._failed()
        if result.grade:
            reward = self._maker.as_trainers(result.grade.reward, result.grade.parts)
            metadata |= result.grade.metadata or {}
            metadata[TAKES_LOWEST] = result.takes_lowest and not self._is_scored_later
            if not getattr(self._args, "group_rm", False):
                metadata[REPORTED] = bool(await self._end(self.played.ending(result)))
        branches = await self._branches()
        if not branches:
            logger.warning("the agent of session %s sampled nothing that can train", self.session)
            if not metadata.get(REPORTED):
                await self._end(NO_ROW)
            return self._failed()
        branches = await self._rewarded(branches, reward)
        return await self._with_scores(branches, was_finished=reward is not None) if self._has_teacher else branches

    async def _branches(self) -> Branches:
        query = self._maker.query
        if self.was_suspended and getattr(self._args, "mask_offpolicy_in_partial_rollout", False):
            query |= {"max_staleness": 0, "mask_stale": True}
        rows = await self.router.rows(self.session, has_teacher=self._has_teacher, **query)
        # An evaluation would count each branch as an episode.
        return await self._maker.branches(self.sample, rows[:1] if self._call.evaluation else rows)

    def _failed(self) -> Branches:
        return self._maker.stand_in(self.sample, None if self._is_scored_later else self._maker.as_trainers(0.0))

    async def _with_scores(self, branches: Branches, *, was_finished: bool) -> Branches:
        """A rollout's rows have all of the teacher's scores only once it has its reward."""
        reward = branches.reward
        if not was_finished:
            branches = await self._branches()
        if not branches:
            return self._failed()
        if not all(getattr(branch, "teacher_log_probs", None) for branch in branches):
            raise settings.refuse(self._args, "with a teacher, each episode needs a reward that is a number")
        branches.reward = reward
        return branches

    @property
    def _is_scored_later(self) -> bool:
        """A reward model of groups scores each rollout, and the trainer's own teacher each sample."""
        args = self._args
        is_distilled = getattr(args, "use_opd", False) and getattr(args, "opd_type", "sglang") == "sglang"
        return bool(
            getattr(args, "group_rm", False) or (is_distilled and not (self._call.evaluation or self._has_teacher))
        )

    async def _report(self, sample: Any, reward: Any) -> Json:
        key = (self._call.evaluation and getattr(self._args, "eval_reward_key", None)) or self._args.reward_key
        fields = samples.reward_fields(reward, key)
        if not fields or getattr(self._args, "group_rm", False):
            return {}
        result = await self._end(fields)
        sample.metadata[REPORTED] = bool(result)
        return result

    async def _rewarded(self, branches: Branches, reward: Any) -> Branches:
        if self._is_scored_later:
            for branch in branches:
                branch.metadata["agent_reward"], branch.reward = reward, None
            return branches
        if reward is None:  # The trainer's reward model would score each branch alone.
            rm_hub = import_module(f"{settings.trainer_of(self.sample)}.rollout.rm_hub")
            [reward] = await rm_hub.batched_async_rm(self._args, branches[:1])
            outcome = (await self._report(branches[0], reward)).get("outcome", "rewarded")
            for branch in branches:
                branch.metadata["outcome"] = outcome
                if outcome == "overflow":
                    samples.set_status(branch, "truncated")
        branches.reward = reward
        return branches


async def follow_trainers_workers(router: RouterConnection, args: Any) -> None:
    """If the trainer has a router of its own, its workers register there."""

    async def listed() -> list[str]:
        async with httpx.AsyncClient(base_url=settings.trainers_router(args), trust_env=False) as http:
            if getattr(args, "use_miles_router", False):
                urls = (await http.get("/list_workers")).raise_for_status().json()["urls"]
            else:
                urls = [one["url"] for one in (await http.get("/workers")).raise_for_status().json()["workers"]]
        return [url.partition("@")[0] for url in urls]  # It lists a worker once for each data-parallel rank.

    if router.client.url != settings.trainers_router(args):
        await router.follow(listed)
