"""The embedded worker's server, with replies that a test scripts and faults that it injects."""

import asyncio
import base64
import json
import random
from collections import deque
from weakref import WeakKeyDictionary

from starlette.responses import Response

from radix.turn import pack_ids, unpack_ids
from slime_router.core.request import PROBE_PREFIX
from slime_router.embedded.echo import EchoEngine
from slime_router.embedded.generation import Sample
from slime_router.embedded.scheduler import Batcher
from slime_router.embedded.server import WorkerServer
from slime_router.protocols.sglang.reply import ABORTED
from tests.harness import oracle
from tests.harness.serving import Served, until

# In a script: end the attempt as an abort; wait until it is released or aborted.
ABORT, HOLD = "<abort>", "<hold>"
IMAGE_TOKEN, IMAGE_LENGTH = "<empty_output>", 64
EXPERT_LAYERS, EXPERT_TOP_K = 3, 2


class ScriptedScheduler(Batcher):
    def __init__(self, worker, **options):
        super().__init__(EchoEngine(), **options)
        self._worker = worker
        self._state = WeakKeyDictionary()

    def submit(self, generation):
        worker = self._worker
        script = worker.scripts.popleft() if worker.scripts else worker.script(*worker.improvise(generation))
        self._state[generation] = [deque(script), oracle.digest(generation.prompt)]
        super().submit(generation)

    async def _step(self, batch):
        await self._worker.awake.wait()
        for generation in batch:
            await self._admit(generation)
        waiting = [not generation.finish and not self._advance(generation) for generation in batch]
        await asyncio.sleep(self._worker.delay or (0.002 if all(waiting) else 0))

    def _advance(self, generation):
        worker, state = self._worker, self._state[generation]
        script = state[0]
        while script and (callable(script[0]) or (script[0] == HOLD and worker.released)):
            if callable(step := script.popleft()):
                step()
        if script and script[0] in (HOLD, ABORT):
            if script[0] == HOLD and not generation.abort:
                return False
            generation.end(ABORTED)
        else:
            token = script.popleft() if script else worker.eos
            generation.abort |= bool(script) and script[0] == ABORT
            state[1], logprob = oracle.extend(state[1], token), -worker.random.randrange(1, 2**22) / 2**20
            worker.notes.add((state[1], logprob, self.version))
            generation.add(Sample(token, logprob, ((logprob, token),)), self.version)
        return True


def experts_for(tokens, start=0):
    """Made-up routed experts: a row for each position from `start`, up to the last token."""
    width = EXPERT_LAYERS * EXPERT_TOP_K
    return pack_ids([tokens[at] + at + cell for at in range(start, len(tokens) - 1) for cell in range(width)])


class Worker(WorkerServer):
    def __init__(self, model, notes, *, version="default", incremental=False, delay=0, info=None, old=False, **options):
        """An `old` worker is like SGLang 0.5.16: it has no `/ready` and no version spans."""
        self.old = old
        serving = {name: options.pop(name) for name in ("host", "keep_alive") if name in options}
        super().__init__(model, ScriptedScheduler(self, version=version, **options), 2**18, incremental)
        self.notes, self.delay, self.info = notes, delay, info or {}
        self.eos = self.ids(model.special_tokens["eos_token"])[0]
        self.served = Served(self._serve, **serving)
        self.url = self.served.url
        self.random = random.Random(self.served.port)
        self.scripts, self.released = deque(), False
        self.improvise = lambda generation: [" ok"]  # The script when none is queued.
        self.edit = lambda reply, generation: None  # Changes a reply or an event in place.
        self.faults = deque()  # ASGI apps, each of which answers one /generate in our place.
        self.routes = {}  # ASGI apps that take over a path.
        if old:
            self.routes["/ready"] = Response(status_code=404)
        self.calls = []  # Every request, as (path, body, headers).
        self.expert_bytes = 0
        self.is_asked_to_go_on = False  # The router waits for the end of a pause.
        self.awake = asyncio.Event()  # While it is clear, the worker hangs.
        self.awake.set()

    def ids(self, text):
        return list(unpack_ids(self.model.encoder.encode_after(text.encode())))

    def text(self, ids):
        return self.model.encoder.vocabulary.decode(ids)

    def script(self, *steps):
        """Texts, ids, lists of ids, functions to call, ABORT and HOLD. The end token follows by itself."""
        script = []
        for step in steps:
            is_text = isinstance(step, str) and step not in (ABORT, HOLD)
            script += self.ids(step) if is_text else step if isinstance(step, list) else [step]
        return script

    def say(self, *steps):
        """Script the next attempt. Each text is tokenized on its own."""
        self.scripts.append(script := self.script(*steps))
        return [step for step in script if isinstance(step, int)]

    def answer(self, body, status=200, **options):
        """Answer the next /generate with this."""
        content = body if isinstance(body, bytes | str) else json.dumps(body)
        self.faults.append(Response(content, status, **{"media_type": "application/json"} | options))

    def set_version(self, version):
        self.scheduler.version = version

    def received(self, path="/generate"):
        return [body for called, body, _ in self.calls if called == path]

    @property
    def last(self):
        return self.received()[-1]

    @property
    def running(self):
        return len(self.scheduler.running)

    async def die(self):
        await self.served.stop()

    async def restart(self, version):
        self.scheduler = ScriptedScheduler(self, version=version)
        await self.served.start()

    def server_info(self):
        return super().server_info() | self.info

    def prompt_ids(self, given, content):
        ids = super().prompt_ids(given, content)
        return self.prompt_ids_with_images(ids) if content.get("image_data") else ids

    def prompt_ids_with_images(self, ids):
        """As a multimodal processor does: back to text, tokenized again, and every placeholder expanded."""
        ids, [image] = self.ids(self.text(ids)), self.ids(IMAGE_TOKEN)
        return [token for token in ids for _ in range(IMAGE_LENGTH if token == image else 1)]

    def reply(self, generation, incremental):
        reply = super().reply(generation, incremental)
        if generation.finish and generation.output and generation.body.get("return_routed_experts"):
            rows = experts_for(generation.prompt + generation.output, generation.body["routed_experts_start_len"])
            reply["meta_info"]["routed_experts"] = base64.b64encode(rows).decode()
            self.expert_bytes += len(rows)
        if self.old:
            reply["meta_info"].pop("weight_versions", None)
            reply["meta_info"]["weight_version"] = self.scheduler.version
        self.edit(reply, generation)
        return reply

    async def _probed(self, content):
        """The router asks whether a pause is over. That takes no script, and shows in no list."""
        assert content["sampling_params"]["max_new_tokens"] == 0, "the router samples nothing of its own"
        scheduler = self.scheduler
        self.is_asked_to_go_on |= scheduler.paused
        await until(lambda: not scheduler.paused and not scheduler._updating.locked(), 120)
        return Response(status_code=400)

    async def _serve(self, scope, receive, send):
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        body, more = b"", True
        while more:
            message = await receive()
            body, more = body + message.get("body", b""), message.get("more_body")
        content = json.loads(body) if body.startswith(b"{") else body
        if (
            isinstance(content, dict)
            and str(content.get("rid")).startswith(PROBE_PREFIX)
            and not content.get("return_logprob")
        ):
            return await (await self._probed(content))(scope, receive, send)
        self.calls.append((scope["path"], content, dict(scope["headers"])))
        unread = [{"type": "http.request", "body": body}]

        async def replay():
            return unread.pop() if unread else await receive()

        await self.awake.wait()
        app = self.faults.popleft() if self.faults and scope["path"] == "/generate" else self.routes.get(scope["path"])
        await (app or self.app)(scope, replay, send)
