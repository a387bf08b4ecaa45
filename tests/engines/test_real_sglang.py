"""On real SGLang servers. `scripts/sglang-cpu install` comes first, for 0.5.23 and for 0.5.16."""

import asyncio
import json
import os
import subprocess
import sys
import time
from collections import Counter
from pydoc_data.topics import topics

import psutil
import pytest

from radix.turn import unpack_ids
from slime_router import engines
from slime_router.benchmarks.with_sglang import BROKEN
from slime_router.cli import app, launch
from slime_router.core.config import Config
from slime_router.core.pacing import Pacer
from slime_router.engines.base import Network
from slime_router.models.parser import checked_call
from slime_router.training.verify import verify
from tests.engines.test_contract import scorer, under_way
from tests.harness import ROOT, models, policy
from tests.harness.agents import TOOLS
from tests.harness.rig import finish, joined, pairs
from tests.harness.serving import until
from tests.models.test_templates import ARGUMENTS, own_call, template_of

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(1200)]
SAMPLING = {"temperature": 1.0, "max_new_tokens": 12}
QUESTIONS = ["Invent a name for a fruit, and describe it.", "Write a rhyme about it.", "Now say it in French."]


@pytest.fixture(scope="module")
def old_server():
    command = [str(ROOT / "scripts/sglang-cpu"), "serve"]
    with launch.Process(command, env=os.environ | {"SGLANG_CPU_VERSION": "0.5.16"}) as server:
        yield server.wait()


@pytest.fixture(scope="module")
def servers():
    """Two of 0.5.23. The second streams increments."""
    serve = [str(ROOT / "scripts/sglang-cpu"), "serve"]
    with launch.Process(serve) as first, launch.Process([*serve, "--incremental-streaming-output"]) as second:
        yield first.wait(), second.wait()


async def routed(rig, servers, **settings):
    if len(servers) > 1:  # An earlier test may have moved one of them on.
        for server in servers:
            (await rig.http(server.url).post("/update_weight_version", {"new_version": "default"})).ok
    return rig.http((await rig.router(worker_urls=tuple(server.url for server in servers), **settings)).url)


async def rollout(router, session, opening="", turns=3, params=SAMPLING):
    text, replies = opening, []
    for question in (QUESTIONS * 2)[:turns]:
        text += f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        replies.append(await router.generate(text, session, params=params))
        text += replies[-1]["text"] + "<|im_end|>\n"
    return replies


async def rescored(rig, server, rows):
    """Has SGLang score every row. Returns the number of mask-1 tokens, all of which agree."""
    gaps = []
    for row in rows:
        reply = await rig.http(server.url).generate(
            row["tokens"], params={"max_new_tokens": 0}, return_logprob=True, logprob_start_len=0
        )
        scores = zip(reply["meta_info"]["input_token_logprobs"], row["rollout_logp"], row["loss_mask"], strict=True)
        gaps += [abs(entry[0] - logprob) for entry, logprob, bit in scores if bit]
    print(f"{len(gaps)} tokens in {len(rows)} rows scored again; the largest gap is {max(gaps):.1e}")
    assert max(gaps) < 1e-3
    return len(gaps)


def sampled(rollouts):
    return sum(len(reply["output_ids"]) for replies in rollouts for reply in replies)


def hidden_tail(reply):
    """How many of its last tokens its text does not show, after the end token that `rollout` spells next."""
    from transformers import AutoTokenizer

    tokenizer, ids = AutoTokenizer.from_pretrained(models.smol()), reply["output_ids"]
    shown = len(ids)
    while shown and (
        ids[shown - 1] in tokenizer.added_tokens_decoder or tokenizer.decode(ids[:shown]).endswith("\ufffd")
    ):
        shown -= 1
    tail = tokenizer.convert_ids_to_tokens(ids[shown:])
    return len(tail) - (tail.index("<|im_end|>") + 1 if "<|im_end|>" in tail else 0)


async def after_turns(router, turns):
    while (await router.stats())["turns"] < turns:  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    await asyncio.sleep(1)


async def test_the_tokenizer_agrees(rig, servers):
    router = await routed(rig, servers, hf_checkpoint=None)
    assert [worker["tokenizer_agrees"] for worker in (await router.get("/workers")).ok["workers"]] == [True, True]
    for text in topics.values():
        theirs = (await router.post("/tokenize", {"prompt": text[:4000]})).ok["tokens"]
        assert list(unpack_ids(models.load(models.smol()).encoder.encode_prompt(text[:4000]))) == theirs


async def test_rollouts_through_a_pause_and_a_version_change(rig, servers):
    router, workers = await routed(rig, servers), [rig.http(server.url) for server in servers]
    calls = asyncio.gather(*(rollout(router, f"s{number}" if number % 2 else None) for number in range(12)))
    await after_turns(router, 6)
    # Straight to the workers, as trainers do.
    for path, body in (("/pause_generation", {}), ("/update_weight_version", {"new_version": "1"})):
        await asyncio.gather(*(worker.post(path, body) for worker in workers))
        await asyncio.sleep(1)
    await asyncio.gather(*(worker.post("/continue_generation", {}) for worker in workers))
    rollouts, rows, stats = await calls, await router.rows(), await router.stats()
    assert [len(row["turns"]) for row in rows] == [3] * 12
    assert "abort" not in {finish(reply) for replies in rollouts for reply in replies}
    assert stats["resumes"] > 0
    assert any(len(reply["meta_info"]["weight_versions"]) == 2 for replies in rollouts for reply in replies)
    assert await rescored(rig, servers[0], rows) == sampled(rollouts)


@pytest.fixture(params=["0.5.16", "0.5.23"])
def server(request):
    return request.getfixturevalue("old_server") if request.param == "0.5.16" else request.getfixturevalue("servers")[0]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """The folders of two sets of weights, whose logprobs differ enough to tell which one sampled a token."""
    changed = policy.changed_weights(tmp_path_factory.mktemp("weights") / "changed", "model.norm.weight", 1.25)
    return str(policy.original_weights()), str(changed)


async def load(worker, folder, version, **options):
    body = {"model_path": folder, "weight_version": version, **options}
    assert (await worker.post("/update_weights_from_disk", body)).ok["success"]


async def gaps(worker, row):
    reply = await worker.generate(row["tokens"], params={"max_new_tokens": 0}, return_logprob=True, logprob_start_len=0)
    scores = zip(reply["meta_info"]["input_token_logprobs"], row["rollout_logp"], strict=True)
    return [abs((entry[0] or 0) - logprob) for entry, logprob in scores]


@pytest.mark.parametrize("pause", ["abort", "retract"])
async def test_no_token_is_under_a_version_that_did_not_sample_it(rig, server, weights, pause):
    """The weights really change: in mid-generation, and then between two synchronous steps."""
    worker = rig.http(server.url)
    await load(worker, weights[0], "1")
    router = await routed(rig, [server])
    params = SAMPLING | {"ignore_eos": True}
    try:
        calls = asyncio.gather(
            *(rollout(router, f"s{n}" if n % 2 else None, f"{n}. ", params=params) for n in range(6))
        )
        await after_turns(router, 6)
        await worker.post("/pause_generation", {"mode": pause})
        await asyncio.sleep(3)
        await load(worker, weights[1], "2", flush_cache=pause == "abort")
        await worker.post("/continue_generation", {})
        rollouts = await calls
        rows = await router.rows()
        under = {"2": [await gaps(worker, row) for row in rows]}
    finally:
        await worker.post("/continue_generation", {})
        await load(worker, weights[0], "3")
    under["1"] = [await gaps(worker, row) for row in rows]
    assert "abort" not in {finish(reply) for replies in rollouts for reply in replies}
    assert [len(row["turns"]) for row in rows] == [3] * 6
    checked = Counter()
    for number, row in enumerate(rows):
        for span in row["weight_versions"]:
            versions = {span["version"], span.get("through", span["version"])}
            for at in range(span["start"], span["end"]):
                assert row["loss_mask"][at] and min(under[version][number][at] for version in versions) < 1e-3
                checked[" to ".join(sorted(versions))] += 1
    print("tokens by version:", dict(checked))
    assert checked["1"] and checked["2"]
    assert checked.total() == sampled(rollouts) - sum(
        hidden_tail(reply) for replies in rollouts for reply in replies[:-1]
    )
    await rollout(router, "next step", turns=1)
    [row] = await router.rows(max_staleness=0)
    assert [(span["version"], span.get("through")) for span in row["weight_versions"]] == [("3", None)]


async def test_a_pause_in_place_gives_spans_or_a_range(rig, server):
    worker = rig.http(server.url)
    await worker.post("/update_weight_version", {"new_version": "1"})
    router = await routed(rig, [server])
    call = asyncio.ensure_future(router.generate("Once", params={"max_new_tokens": 100, "ignore_eos": True}))
    await asyncio.sleep(1.5)
    await worker.post("/pause_generation", {"mode": "in_place"})
    await worker.post("/update_weight_version", {"new_version": "2", "abort_all_requests": False})
    await worker.post("/continue_generation", {})
    await call
    has_spans = "weight_versions" in (await worker.generate("Once", params={"max_new_tokens": 1}))["meta_info"]
    [row] = await router.rows()
    spans = [(span["version"], span.get("through")) for span in row["weight_versions"]]
    assert spans == ([("1", None), ("2", None)] if has_spans else [("1", "2")])
    assert await rescored(rig, server, [row]) == 100


@pytest.mark.parametrize(("count", "length"), [(2, 3), (8, 3), (300, 1500)])
async def test_a_synchronous_step_of_text_rollouts_drains_at_its_abort(rig, server, count, length):
    """With the long prompts, nearly all wait in the router for room."""
    router = await rig.router(worker_urls=(server.url,))
    scheduler = router.pipeline.served.scheduler
    for _ in range(500):
        scheduler.turn_stats.note_turn(60)
    for worker in router.pipeline.served.fleet.workers.values():
        worker.config.max_total_num_tokens = 2000  # Else a CPU would read prompts for minutes.
    params = {"max_new_tokens": 400, "ignore_eos": True}
    calls = asyncio.gather(*(router.generate(f"{number}" + " a" * length, params=params) for number in range(count)))
    await until(lambda: len(router.pipeline.in_flight) == count, 60)
    await under_way(rig.http(server.url), calls)
    waiting, aborted_at = len(scheduler.waiting), time.monotonic()
    await rig.http(server.url).post("/abort_request", {"abort_all": True})
    assert set(map(finish, await calls)) == {"abort"}
    print(f"{count} drained in {time.monotonic() - aborted_at:.2f} s, of which {waiting} waited in the router")
    assert ((await router.stats())["resumes"], waiting) == (0, 298 if count == 300 else 0)


@pytest.mark.parametrize("aborts", [1, 2])
async def test_a_lone_text_request_is_resumed_once(rig, server, aborts):
    router, worker = await routed(rig, [server]), rig.http(server.url)
    call = asyncio.ensure_future(router.generate("Once", params={"max_new_tokens": 150, "ignore_eos": True}))
    for _ in range(aborts):
        await asyncio.sleep(0.5)
        await under_way(worker, call)
        await worker.post("/abort_request", {"abort_all": True})
    assert (finish(await call), (await router.stats())["resumes"]) == ("length" if aborts == 1 else "abort", 1)


async def test_a_pause_while_grammars_compile_costs_no_chat(rig, servers):
    """Each schema is new, and is still compiling when the pause comes. 0.5.16 has no grammars on a CPU."""
    router, worker = await routed(rig, servers[:1]), rig.http(servers[0].url)

    def chat(number):
        fields = {f"{time.time()}-{number}-{field}": {"type": "string", "maxLength": 50} for field in range(40)}
        schema = {"type": "json_schema", "json_schema": {"schema": {"type": "object", "properties": fields}}}
        body = {"messages": [{"role": "user", "content": "Hi"}], "response_format": schema, "max_tokens": 4}
        return router.post("/v1/chat/completions", body)

    calls = asyncio.gather(*map(chat, range(14)))
    await asyncio.sleep(1)
    await worker.post("/pause_generation", {})
    await worker.post("/continue_generation", {})
    assert [answer.status for answer in await calls] == [200] * 14
    stats = await router.stats()
    print(f"{stats['aborts']} were aborted")
    assert (stats["aborts"] > 0, stats["tokens_masked"]["grammar"]) == (True, stats["sampled_tokens"])


async def test_a_trainer_that_has_its_last_reply_can_flush_the_worker(rig, server):
    """SGLang may refuse once after any request, until its scheduler has gone round again. So most must succeed."""
    router, worker = await routed(rig, [server]), rig.http(server.url)
    flushes = Counter()
    for _ in range(10):
        await router.generate("Once", params={"max_new_tokens": 4})
        flushes[(await worker.post("/flush_cache")).status] += 1
    print("flushes by status:", dict(flushes))
    assert flushes[200] >= 8


async def test_new_weights_read_no_old_kv(rig, server, tmp_path):
    await policy.check_that_new_weights_read_no_old_kv(await routed(rig, [server]), rig.http(server.url), tmp_path)


async def test_top_p_with_masks_passes_verify_across_an_abort(rig, server, tmp_path):
    router = await routed(rig, [server])
    await router.open("s", sampling_params={"top_p": 0.9, "top_k": 20, "temperature": 0.8}, return_sampling_mask=True)
    body = {"messages": [{"role": "user", "content": QUESTIONS[0]}], "max_tokens": 40, "ignore_eos": True, "rid": "job"}
    call = await under_way(router, router.post("/sessions/s/v1/chat/completions", body))
    await rig.http(server.url).post("/abort_request", {"rid": "job"})
    (await call).ok
    [row] = await router.rows(session_id="s", top_p=True)
    assert (row["turns"][0]["logprobs_mode"], (await router.stats())["resumes"]) == ("processed", 1)
    report = await asyncio.to_thread(verify, [row], scorer())
    print(f"the largest gap within the masks is {report.largest:.1e}")
    assert (sum(gaps.tokens for gaps in report.by_version.values()), report.largest < 1e-3) == (40, True)


@pytest.mark.parametrize("order", [{"abort_all": True}, {"rid": "job"}])
async def test_a_trainers_own_abort_comes_back_in_update_mode(rig, server, order):
    router = await routed(rig, [server], on_abort="update")
    call = asyncio.ensure_future(
        router.generate("Once", params={"max_new_tokens": 1900, "ignore_eos": True}, rid="job")
    )
    await asyncio.sleep(1.5)
    await rig.http(server.url).post("/abort_request", order)
    assert (finish(await call), (await router.stats())["resumes"]) == ("abort", 0)


@pytest.mark.parametrize("incremental", [False, True])
async def test_streams_choices_and_batches(rig, servers, incremental):
    server = servers[incremental]
    router, params = await routed(rig, [server]), SAMPLING | {"ignore_eos": True}
    stream = asyncio.ensure_future(
        router.send("Once upon a time", params=params | {"max_new_tokens": 60}, stream=True, rid="job")
    )
    await asyncio.sleep(2)
    await rig.http(server.url).post("/abort_request", {"rid": "job"})
    text, ids, logprobs = joined((await stream).events, incremental)
    assert (text, (await router.stats())["resumes"]) == (
        models.load(models.smol()).encoder.vocabulary.decode(ids, True),
        1,
    )
    events = (await router.send("A list of", params=params | {"n": 2}, stream=True)).events
    expected = [logprobs, *(joined([e for e in events if e["index"] == n], incremental)[2] for n in range(2))]
    expected += map(pairs, await router.generate("The cat", params=params | {"n": 3}))
    expected += map(pairs, (await router.post("/generate", {"text": ["Red", "Blue"], "sampling_params": params})).ok)
    rows = await router.rows()
    recorded = [list(zip(row["tokens"], row["rollout_logp"], strict=True))[row["turns"][0]["start"] :] for row in rows]
    assert sorted(recorded) == sorted(expected)
    assert await rescored(rig, server, rows) == 60 + 7 * 12


async def test_the_end_of_step_abort_drains_running_and_queued_requests(rig, servers):
    router = await routed(rig, servers)
    params = {"max_new_tokens": 1000, "ignore_eos": True}
    calls = asyncio.gather(*(router.generate([500 + number], params=params) for number in range(300)))
    await asyncio.sleep(8)
    for url in (await router.get("/list_workers")).ok["urls"]:
        await rig.http(url).post("/abort_request", {"abort_all": True})
    assert set(map(finish, await calls)) == {"abort"}
    assert (await router.stats())["resumes"] == 0


async def test_bad_input_does_not_kill_the_server(rig, servers):
    router = await routed(rig, servers)
    assert [(await router.send(prompt)).status for prompt in ("", [], [49152], [500] * 3000)] == [400] * 4
    assert await router.states() == ["healthy"] * 2


async def test_cache_aware_routing_beats_round_robin(rig, servers):
    shares = {}
    for name in ("round_robin", "cache_aware"):
        router = await routed(rig, servers, policy=name)
        assert (await router.post("/flush_cache")).status == 200
        openings = [f"{number} {text[:300]}\n" for number, text in enumerate(list(topics.values())[:9])]
        rollouts = await asyncio.gather(
            *(rollout(router, None, opening, 4, SAMPLING | {"max_new_tokens": 3}) for opening in openings)
        )
        metas = [reply["meta_info"] for replies in rollouts for reply in replies]
        shares[name] = sum(meta["cached_tokens"] for meta in metas) / sum(meta["prompt_tokens"] for meta in metas)
    print("share of prompt tokens in the workers' prefix cache:", shares)
    assert shares["cache_aware"] > shares["round_robin"] + 0.05


async def test_an_unmodified_agent_passes_verify(rig, servers, tmp_path):
    router = await routed(rig, servers)
    environment = os.environ | {"OPENAI_BASE_URL": f"{router.url}/sessions/trip/v1", "OPENAI_API_KEY": "none"}
    await asyncio.to_thread(subprocess.run, [sys.executable, ROOT / "examples/agent.py"], env=environment, check=True)
    [row] = await router.rows()
    print(models.load(models.smol()).encoder.vocabulary.decode(row["tokens"]))
    assert len(row["turns"]) >= 2
    await asyncio.to_thread(app, ["export", "--url", router.url, "--out", str(tmp_path / "agent.jsonl")])
    assert await asyncio.to_thread(app, ["verify", str(tmp_path / "agent.jsonl"), "--worker-url", servers[0].url]) == 0


async def test_no_rollout_fails_when_a_server_is_killed(rig, servers):
    """The last test, since the server stays dead."""
    router = await routed(rig, servers)
    params = SAMPLING | {"ignore_eos": True}
    calls = asyncio.gather(*(rollout(router, f"s{number}", f"{number}. ", params=params) for number in range(8)))
    await after_turns(router, 8)
    doomed = psutil.Process(servers[1].child.pid)
    for process in (doomed, *doomed.children(recursive=True)):
        process.kill()
    rollouts, rows = await calls, await router.rows()
    assert (await router.states(), (await router.stats())["worker_failures"] > 0) == (["healthy", "down"], True)
    assert [len(row["turns"]) for row in rows] == [3] * 8
    hidden = sum(hidden_tail(reply) for replies in rollouts for reply in replies[:-1])
    assert await rescored(rig, servers[0], rows) == sampled(rollouts) - hidden


@pytest.mark.parametrize(("name", "parser"), [("muse_glimmer", "muse"), ("inkling", "inkling")])
async def test_it_parses_the_calls_whose_format_the_router_lacks(servers, name, parser):
    network = Network(Config(), Pacer())
    engine = await engines.detect(servers[0].url, network)
    engine.config.tool_call_parser = parser
    parsed = await engine.parse_reply("".join(own_call(template_of(name))), TOOLS)
    await engine.close()
    await network.close()
    assert list(map(checked_call, parsed.calls)) == [{"name": "weather", "arguments": ARGUMENTS}]


def test_the_benchmark_with_sglang_runs(tmp_path):
    app(["bench", "--quick", "--sglang", f"{ROOT / 'scripts/sglang-cpu'} serve", "--out", str(tmp_path)])
    rows = json.loads((tmp_path / "results.json").read_text())["With SGLang, CPU ms a turn"]
    assert len({(row["tokenizer"], row["callers"], row["behind"]) for row in rows}) == 12 - len(BROKEN)
