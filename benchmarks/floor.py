"""The least that a recording proxy in Python can do. It is a yardstick for the router's CPU, and no product.

It finds the turn that a prompt continues, tokenizes only the rest, relays the worker's bytes, parses them once, and
commits the turn before it answers. It knows nothing of aborts, versions, bad input or scheduling.
"""

import argparse
import asyncio
import gc
import sqlite3
import tempfile
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgspec
import uvicorn
from msgspec import Raw, Struct
from starlette.types import Receive, Scope, Send

from radix.encoder import Encoder
from radix.spelling import spell_ids, spell_packed
from slime_router.models.model import load_model
from slime_router.web.connection import ConnectionPool

OPENING = 200  # A rollout is known by this many first bytes of its prompt.
GATHER_SECONDS = 0.005


class Request(Struct):
    rid: str
    sampling_params: Raw
    text: str = ""
    input_ids: Raw = Raw()
    stream: bool = False


class Meta(Struct, gc=False):
    output_token_logprobs: list[tuple[float, int, None]]


class Reply(Struct, gc=False):
    text: str
    output_ids: list[int]
    meta_info: Meta


class History(NamedTuple):
    """A rollout so far: as its client spells it, and as the worker gets it."""

    said: bytes = b""
    ids: bytes = b""


read_request = msgspec.json.Decoder(Request).decode
read_replies = msgspec.json.Decoder(Reply).decode_lines
read_ids = msgspec.json.Decoder(list[int]).decode


class Journal:
    """Commits all the turns that end at about one time together."""

    def __init__(self, path: Path) -> None:
        self._file = sqlite3.connect(path, check_same_thread=False)
        self._file.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE turns (data)")
        self._thread = ThreadPoolExecutor(1)
        self._turns: list[tuple[bytes]] = []
        self._next_commit: asyncio.Task[None] | None = None

    def add(self, turn: bytes) -> asyncio.Task[None]:
        self._turns.append((turn,))
        self._next_commit = self._next_commit or asyncio.create_task(self._commit())
        return self._next_commit

    async def _commit(self) -> None:
        await asyncio.sleep(GATHER_SECONDS)
        turns, self._turns, self._next_commit = self._turns, [], None
        await asyncio.get_running_loop().run_in_executor(self._thread, self._write, turns)

    def _write(self, turns: list[tuple[bytes]]) -> None:
        with self._file:
            self._file.executemany("INSERT INTO turns VALUES (?)", turns)


class Floor:
    def __init__(self, encoder: Encoder, worker_url: str, journal: Journal) -> None:
        self._encoder = encoder
        self._worker = ConnectionPool(f"{worker_url}/generate", {})
        self._journal = journal
        self._rollouts: dict[bytes, History] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        pieces = [await receive()]
        while pieces[-1].get("more_body"):
            pieces.append(await receive())
        if scope["path"] == "/generate":
            await self._generate(read_request(b"".join(piece["body"] for piece in pieces)), send)
        else:
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body"})

    async def _generate(self, request: Request, send: Send) -> None:
        prompt = request.text.encode() or bytes(request.input_ids)[1:-1].translate(None, b" ") + b","
        known = self._rollouts.get(prompt[:OPENING], History())
        if not prompt.startswith(known.said):
            known = History()
        rest = prompt[len(known.said) :]
        if request.text:
            context = self._encoder.encode_after(rest)
            ids = known.ids + spell_packed(context)
        else:
            context, ids = array("I", read_ids(b"[%b]" % rest[:-1])).tobytes(), prompt

        received, unsent = await self._relay(request, ids, send)
        events = received.removeprefix(b"data: ").removesuffix(b"\n\ndata: [DONE]\n\n").replace(b"\n\ndata: ", b"\n")
        replies = read_replies(events)
        sampled = [token for reply in replies for token in reply.output_ids]
        logprobs = array("f", [entry[0] for reply in replies for entry in reply.meta_info.output_token_logprobs])
        ids += spell_ids(sampled)
        said = prompt + "".join(reply.text for reply in replies).encode() if request.text else ids
        self._rollouts[prompt[:OPENING]] = History(said, ids)
        await self._journal.add(context + array("I", sampled).tobytes() + logprobs.tobytes())

        if not request.stream:
            headers = [(b"content-length", b"%d" % len(unsent))]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": unsent})

    async def _relay(self, request: Request, ids: bytes, send: Send) -> tuple[bytes, bytes]:
        """The worker's whole reply, and the end of it that the client is to get once the turn is committed."""
        fields = {"rid": request.rid, "sampling_params": request.sampling_params, "stream": request.stream}
        head = msgspec.json.encode(fields | {"return_logprob": True})[:-1]
        pieces, sent = [], 0
        with await self._worker.connect() as connection:
            connection.send(self._worker.request(head, b',"input_ids":[', ids[:-1], b"]}"))
            await connection.head()
            if request.stream:
                await send({"type": "http.response.start", "status": 200})
            while piece := await connection.read():
                pieces.append(piece)
                if request.stream and not piece.endswith(b"[DONE]\n\n"):
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
                    sent += len(piece)
        received = b"".join(pieces)
        return received, received[sent:]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("worker_url")
    parser.add_argument("--port", type=int)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        app = Floor(load_model(options.model).encoder, options.worker_url, Journal(Path(folder) / "turns.db"))
        gc.freeze()
        gc.set_threshold(50_000)
        uvicorn.run(app, port=options.port, interface="asgi3", lifespan="off", access_log=False, log_level="error")


if __name__ == "__main__":
    main()
