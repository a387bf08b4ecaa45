"""Releasing an SGLang server's GPU memory. The server dies of a generation that runs at that time, or afterwards.

So it is paused from before the release until all that was released is back.
"""

from slime_router.core.errors import RouterError, WorkerError
from slime_router.engines import orders
from slime_router.engines.base import Control, Engine
from slime_router.web.client import HttpAnswer

RELEASE, RESUME = "/release_memory_occupation", "/resume_memory_occupation"
PAUSE, CONTINUE = "/pause_generation", "/continue_generation"
ALL_TAGS = ("weights", "kv_cache", "cuda_graph")


class MemoryGuard:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.released: set[str] = set()
        self.pause_mode: str | None = None  # Of a pause that the trainer has asked for.

    async def carry_out(self, control: Control) -> HttpAnswer:
        if control.path == RELEASE:
            return await self._release(control)
        if control.path == CONTINUE and self.released:
            return orders.DONE  # It goes on once its memory is back.
        answer = await self._engine.pass_on(control)
        is_whole_again = control.path == RESUME and self.released and self.released <= _tags(control)
        if answer.status == 200 and is_whole_again and not self.pause_mode:
            await self._order(CONTINUE, control)
        return answer

    async def _release(self, control: Control) -> HttpAnswer:
        _tags(control)
        if self.pause_mode == "in_place":
            raise RouterError('memory cannot be released under frozen generations: pause with mode "abort"', 409)
        must_pause = not (self.pause_mode or self.released)
        if must_pause:
            await self._order(PAUSE, control)
        answer = await self._engine.pass_on(control)
        if answer.status != 200 and must_pause:
            await self._order(CONTINUE, control)
        return answer

    async def _order(self, path: str, control: Control) -> None:
        answer = await self._engine.post(path, {"mode": "abort"} if path == PAUSE else {}, control.seconds, admin=True)
        if answer.status != 200:
            raise WorkerError(*answer)

    def follow(self, control: Control) -> None:
        if control.path == RELEASE:
            self.released |= _tags(control)
        elif control.path == RESUME:
            self.released -= _tags(control)
        elif control.path == PAUSE:
            self.pause_mode = orders.read(control, orders.Pause).mode
        elif control.path == CONTINUE:
            self.pause_mode = None


def _tags(control: Control) -> set[str]:
    return set(orders.read(control, orders.Memory).tags or ALL_TAGS)
