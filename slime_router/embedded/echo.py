"""An engine without a model."""

import asyncio
import zlib
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from radix.turn import pack_ids
from slime_router.embedded.generation import RunningRequest, Sample, SamplingParams


def made_up_logprob(checksum: int) -> float:
    """Exact as a float32."""
    return -(checksum % 2**20 + 1) / 2**18


class EchoEngine:
    """Repeats the prompt's tokens. A logprob is a checksum of the token and its context, so `verify` works."""

    def __init__(self, delay: float = 0.0) -> None:
        self.delay = delay
        self._checksums: WeakKeyDictionary[RunningRequest, int] = WeakKeyDictionary()

    def check(self, sampling: SamplingParams) -> None:
        """Every parameter is accepted."""

    def next_token(self, generation: RunningRequest) -> int:
        return generation.prompt[len(generation.output) % len(generation.prompt)]

    def logprob(self, checksum: int, version: str) -> float:
        return made_up_logprob(checksum)

    async def step(self, generations: Sequence[RunningRequest], version: str) -> list[Sample]:
        await asyncio.sleep(self.delay)
        samples = []
        for generation in generations:
            token = self.next_token(generation)
            context = self._checksums[generation] if generation.output else zlib.crc32(pack_ids(generation.prompt))
            checksum = self._checksums[generation] = zlib.crc32(pack_ids([token]), context)
            logprob = self.logprob(checksum, version)
            samples.append(Sample(token, logprob, ((logprob, token),)))
        return samples

    async def score(self, ids: Sequence[int], version: str) -> list[float]:
        checksum, logprobs = 0, []
        for token in ids:
            checksum = zlib.crc32(pack_ids([token]), checksum)
            logprobs.append(self.logprob(checksum, version))
        return logprobs[1:]

    async def load(self, path: str) -> None:
        """There are no weights."""
