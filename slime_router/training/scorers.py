"""Two ways to score tokens again: with a model here, or on a worker."""

from collections.abc import Coroutine, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from anyio.from_thread import BlockingPortal, start_blocking_portal

from slime_router import engines
from slime_router.core.config import Config
from slime_router.core.errors import RouterError, Unreachable, WorkerError
from slime_router.core.pacing import Pacer
from slime_router.engines.base import Network
from slime_router.models.model import load_model
from slime_router.training.verify import Distribution

T = TypeVar("T")


class ModelScorer:
    reshapes = True

    def __init__(
        self, name: str, device: str | None, trust_remote_code: bool, adapter: str | None = None, **loading: Any
    ) -> None:
        """`adapter` is `NAME=FOLDER`, or a folder that has the adapter's name. `loading` is for `load_weights`."""
        from slime_router.models import weights

        self._model = load_model(name, trust_remote_code)
        self._weights = weights.load_weights(name, device, trust_remote_code, **loading)
        self._score = weights.score
        self.adapter: str | None = None
        if adapter:
            called, _, folder = adapter.rpartition("=")
            self.adapter = called or Path(folder).name
            self._weights = weights.with_adapter(self._weights, Path(folder).expanduser())

    def score(self, ids: Sequence[int], distributions: Sequence[Distribution]) -> list[float]:
        highest = max(chain(ids, *(one.mask for one in distributions)))
        if highest >= self._model.vocab_size:
            raise RouterError(f"token id {highest} is outside the vocabulary of {self._model.name}")
        temperatures = [one.temperature for one in distributions]
        return self._score(self._weights, ids, temperatures, [one.mask for one in distributions])

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.encoder.vocabulary.decode(ids)


class WorkerScorer:
    reshapes = False  # Workers score at temperature 1, whatever they are asked.

    def __init__(self, address: str, network: Network, portal: BlockingPortal, adapter: str | None) -> None:
        self.adapter = adapter
        self._address = address
        self._portal = portal
        self._engine = self._run(engines.detect(address, network))
        self._highest_known = -1

    def close(self) -> None:
        self._run(self._engine.close())

    def _run(self, call: Coroutine[Any, Any, T]) -> T:
        async def awaited() -> T:
            return await call

        try:
            return self._portal.call(awaited)
        except (Unreachable, WorkerError) as error:
            raise RouterError(f"cannot score with {self._address}: {error}") from None

    def score(self, ids: Sequence[int], distributions: Sequence[Distribution]) -> list[float]:
        # An id outside the vocabulary would kill the worker, and has no text.
        highest = max(ids)
        if highest > self._highest_known:
            if not self.decode([highest]):
                advice = "check this file with --model"
                raise RouterError(f"token id {highest} is unknown to the worker's tokenizer; {advice}")
            self._highest_known = highest
        return self._run(self._engine.score(ids, self.adapter))

    def decode(self, ids: Sequence[int]) -> str:
        return self._run(self._engine.detokenize(ids))


@contextmanager
def worker_scorer(address: str, key: str | None, adapter: str | None = None) -> Iterator[WorkerScorer]:
    network = Network(Config(worker_api_key=key), Pacer())
    with start_blocking_portal() as portal:
        try:
            with closing(WorkerScorer(address, network, portal, adapter)) as scorer:
                yield scorer
        finally:
            portal.call(network.close)
