"""`demo`: the main job, end to end."""

import asyncio
import shlex
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import httpx
from rich.console import Console
from rich.progress import Progress
from rich.text import Text

from radix.turn import pack_ids
from slime_router.cli import launch
from slime_router.cli.export import export
from slime_router.client import AsyncClient
from slime_router.core.config import SMALL_MODEL
from slime_router.core.errors import RouterError
from slime_router.core.extras import require
from slime_router.core.request import Message
from slime_router.core.sampling import Json
from slime_router.models.model import Model, load_model
from slime_router.models.template import ChatTemplate
from slime_router.training.formats import read_rows

GROUPS = (
    ("Invent a name for a new kind of fruit.", "Describe its taste in one sentence.", "Now invent a rhyme about it."),
    ("Write a one-line Python function that squares x.", "Now cube it.", "Give the function a silly name."),
    ("Name a made-up planet.", "Who lives there?", "How do they say hello?"),
)
ROLLOUTS_PER_GROUP = 4
SAMPLING = {"temperature": 1.0, "max_new_tokens": 32}
COLOURS = ("green", "magenta", "cyan", "yellow")


async def _rollout(client: AsyncClient, template: ChatTemplate, group: int, advance: Callable[[], None]) -> None:
    """An ordinary text client: it never sees a token id."""
    messages: list[Message] = []
    async with client.session() as session:
        for question in GROUPS[group]:
            messages.append({"role": "user", "content": question})
            reply = await session.generate(template.render(messages, [], {}), sampling_params=SAMPLING)
            messages.append({"role": "assistant", "content": reply["text"]})
            advance()
        await session.reward(reply["meta_info"]["finish_reason"]["type"] == "stop", group_id=group)


async def _update_weights(http: httpx.AsyncClient, console: Console, busy: asyncio.Event) -> None:
    await busy.wait()
    old = (await http.get("/stats")).json()["weight_version"]
    new = str(int(old) + 1) if old.isdecimal() else "1"
    try:
        for path, body in (("/pause_generation", {"mode": "abort"}), ("/update_weight_version", {"new_version": new})):
            response = await http.post(path, json=body)
            if response.is_error:
                raise RouterError(f"{path} failed: {response.text}")
    finally:
        await http.post("/continue_generation", json={})
    console.print(f"Paused in mid-generation, moved from weight version {old} to {new}, and continued.")


async def _run(url: str, model: Model, console: Console) -> dict[str, Any]:
    if model.chat_template is None:
        raise RouterError(f"the demo needs a chat model, and {model.name} has no chat template")
    template, busy = ChatTemplate(model.chat_template, model.special_tokens), asyncio.Event()
    groups = [group for group in range(len(GROUPS)) for _ in range(ROLLOUTS_PER_GROUP)]
    async with AsyncClient(url) as client, httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:
        with Progress(console=console) as progress:
            task = progress.add_task("turns", total=sum(len(GROUPS[group]) for group in groups))

            def advance() -> None:
                progress.advance(task)
                if progress.tasks[0].completed > len(groups):
                    busy.set()

            await asyncio.gather(
                _update_weights(http, console, busy), *(_rollout(client, template, group, advance) for group in groups)
            )
        stats: dict[str, Any] = (await http.get("/stats")).json()
        return stats


def _coloured(row: Json, model: Model, plain: bool) -> Text:
    """Without colours, a sampled span is written `[version: text]`."""
    text, position, decode = Text(), 0, model.encoder.vocabulary.decode
    versions = list(dict.fromkeys(span["version"] for span in row["weight_versions"]))
    colours = {version: COLOURS[index % len(COLOURS)] for index, version in enumerate(versions)}
    for span in row["weight_versions"]:
        text.append(decode(row["tokens"][position : span["start"]]), "dim")
        sampled, position = decode(row["tokens"][span["start"] : span["end"]]), span["end"]
        text.append(f"[{span['version']}: {sampled}]" if plain else sampled, colours[span["version"]])
    if not plain:
        text.append("\n\nmask 0", "dim")
        for version, colour in colours.items():
            text.append(f"   mask 1, version {version}", colour)
    return text


def _survives_retokenizing(row: Json, model: Model) -> bool:
    return model.encoder.encode_prompt(model.encoder.vocabulary.decode(row["tokens"])) == pack_ids(row["tokens"])


def demo(
    *, model: str | None = None, worker_urls: tuple[str, ...] = (), out: Path = Path("demo-trajectories.jsonl")
) -> None:
    """Run multi-turn rollouts through a weight update, and show what a trainer gets.

    Args:
        model: Model name or folder. Default: the workers' own, or else SmolLM2-135M-Instruct.
        worker_urls: Use these workers, not an embedded one. The demo pauses them and raises their weight version.
        out: Where to export the trajectories.
    """
    began, console = time.monotonic(), Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    out, store = out.expanduser(), tempfile.mkdtemp(prefix="slime-router-demo-")
    with ExitStack() as stack:
        if not worker_urls:
            require("torch", "torch", "the demo's embedded worker")
            model = model or SMALL_MODEL
            console.print(f"Starting a worker on {model}, and the router.")
            worker_urls = (stack.enter_context(launch.slime_router("worker", "--model", model)).wait().url,)
        flags = ["--data-dir", store, *(["--hf-checkpoint", model] if model else [])]
        router = stack.enter_context(launch.slime_router("serve", *flags, "--worker-urls", *worker_urls)).wait()
        first = httpx.get(f"{router.url}/workers", trust_env=False).json()["workers"][0]
        name = model or first["config"]["tokenizer_path"]
        if not name or first["state"] == "down":
            raise RouterError(f"worker {first['url']} does not answer, or does not name its model")
        loaded = load_model(name)
        stats = asyncio.run(_run(router.url, loaded, console))
        export(url=router.url, out=out)

    rows = list(read_rows(out))
    console.rule("One trajectory")
    console.print(
        _coloured(max(rows, key=lambda row: len(row["weight_versions"])), loaded, plain=not console.is_terminal)
    )
    console.rule()
    console.print(f"{len(rows)} rollouts, {stats['turns']} turns, {stats['sampled_tokens']} sampled tokens.")
    console.print(f"{stats['aborts']} generations were aborted by the update, and {stats['resumes']} resumed.")
    console.print(
        f"Cache hit rate: {stats['hit_rate']['requests']:.0%} of requests, "
        f"{stats['hit_rate']['tokens']:.0%} of prompt tokens."
    )
    corrupted = sum(not _survives_retokenizing(row, loaded) for row in rows)
    console.print(f"Re-tokenizing the text would have corrupted {corrupted} of {len(rows)} rollouts.")
    console.print(f"Done in {time.monotonic() - began:.0f} s.")
    command = [str(Path(sys.executable).with_name("slime-router")), "view", "--data-dir", store]
    console.print(f"To open these rollouts in your browser, run: {shlex.join(command)}")
