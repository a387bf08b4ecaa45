"""`POST /retrieve_from_text`."""

from typing import Any

from fastapi import Request, Response
from msgspec import Raw, Struct

from radix.index import Search
from radix.retrieval import retrieve
from radix.trajectory import flatten
from slime_router.core.errors import RawLogprobs, RouterError
from slime_router.core.versions import with_doubts
from slime_router.rollouts.cache import Pins
from slime_router.rollouts.model import rollout_of
from slime_router.rollouts.pages.rows import raw_columns
from slime_router.rollouts.training import masked_turns
from slime_router.rollouts.trajectories import describe_versions, has_raw_logprobs
from slime_router.server.routes.base import Routes, documented
from slime_router.server.services import Services
from slime_router.shards.operations import on_owner_or_every
from slime_router.web.exchange import json_response


class Lookup(Struct):
    text: str
    session_id: str | int | None = None
    strict: bool = False


class Retrieved(Struct):
    """One shard's best answer."""

    length: int
    columns: dict[str, Raw]
    weight_versions: list[dict[str, Any]]
    matched_chars: int = 0
    turn: int = 0
    ambiguous: bool = False

    def differs_from(self, other: "Retrieved") -> bool:
        return self.columns["tokens"] != other.columns["tokens"] or self.weight_versions != other.weight_versions


class RetrievalRoutes(Routes):
    def __init__(self, services: Services) -> None:
        super().__init__(services, "trajectories")
        self.router.post("/retrieve_from_text", openapi_extra=documented(Lookup))(self.retrieve_from_text)

    async def retrieve_from_text(self, request: Request) -> Response:
        """The tokens, logprobs and loss mask behind a text."""
        exchange = self.exchange(request)
        lookup = await exchange.read(Lookup)
        session = exchange.session(lookup.session_id)
        results = await self._retrieve(session, lookup.text)
        best = max(results, key=lambda result: (result.matched_chars, result.turn))
        if lookup.strict and best.matched_chars < len(lookup.text):
            covered = f"{best.matched_chars} of the text's {len(lookup.text)} characters"
            raise RouterError(f"recorded turns cover only {covered}", 404)
        rivals = [result for result in results if result.matched_chars == best.matched_chars]
        await self.pipeline.pacer.step(len(lookup.text))
        return json_response(
            {
                **best.columns,
                "response": lookup.text,
                "token_length": best.length,
                "loss_mask_length": best.length,
                "weight_versions": best.weight_versions,
                "matched_chars": best.matched_chars,
                "ambiguous": best.ambiguous or any(map(best.differs_from, rivals)),
            }
        )

    @on_owner_or_every
    async def _retrieve(self, session: str, text: str) -> Retrieved:
        await self.pipeline.pacer.step(len(text))
        vocabulary = self.rollouts.forest.vocabulary
        key = vocabulary.key(text.encode())
        search = Search(session or None, finished=True)
        with Pins(self.rollouts.cache) as pins:
            if search.session:
                await self.rollouts.loader.pin(search.session, pins)
            matches = await self.rollouts.finder.find(self.rollouts.forest.by_text, key, search, pins)
            found = retrieve(vocabulary, key, matches)
            masked = masked_turns(rollout_of(matches[0].cached.tree)) if matches else set()
        if has_raw_logprobs(found.path) and not self.config.accept_raw_logprobs:
            raise RawLogprobs("this text is not handed out, since its", 409)
        rest = b""
        if not matches:
            rest, _ = await self.pipeline.served.tokenizer.prompt(text)
        elif found.rest:
            rest = await self.pipeline.served.tokenizer.after(found.rest)
        tokens = flatten(found.path, {turn.id: kept for turn, kept in found.path if turn.id in masked}, rest)
        path = [(with_doubts(turn, self.rollouts.versions.told_late), kept) for turn, kept in found.path]
        result = Retrieved(len(tokens.ids), raw_columns(tokens), describe_versions(path))
        if matches:
            result.matched_chars = len(text) - len(found.rest.decode(errors="ignore"))
            result.turn = matches[0].cached.turn.id
            result.ambiguous = found.ambiguous
        return result
