"""Registration, health, weight versions and fleet control."""

import asyncio
import socket
from argparse import Namespace
from urllib.parse import quote

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, RedirectResponse

from slime_router import RadixTreeMiddleware, RouterError, SlimeRouter
from slime_router.core.urls import base_url
from tests.harness import models
from tests.harness.serving import Served, until
from tests.harness.worker import HOLD


def states(router):
    return [worker.state for worker in router.pipeline.served.fleet.workers.values()]


async def served_by(router, workers, count=8):
    before = [len(worker.received()) for worker in workers]
    await asyncio.gather(*(router.generate(f"Q{sum(before) + number}") for number in range(count)))
    return [len(worker.received()) - had for worker, had in zip(workers, before, strict=True)]


@pytest.mark.parametrize("spelling", ["http://{}", "http://{}/", "{}", "HTTP://{}"])
async def test_a_url_works_and_is_listed_as_typed(rig, worker, spelling):
    router, url = await rig.router(), spelling.format(worker.url.removeprefix("http://"))
    (await router.post("/workers", {"url": url, "worker_type": "regular"})).ok
    assert (await router.get("/list_workers")).ok["urls"] == [url if "://" in url else f"http://{url}"]
    await router.generate("Q")
    (await router.request("DELETE", f"/workers/{quote(url, safe='')}")).ok
    assert (await router.get("/workers")).ok["workers"] == []


@pytest.mark.parametrize("url", ["[::1]:8000", "::1:8000", "http://[::1]:8000/"])
def test_ipv6_spellings(url):
    assert base_url(url) == "http://[::1]:8000"


async def test_an_ipv6_worker_serves(rig):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    assert (await (await rig.router(await rig.worker(host="::1"))).generate("Q"))["text"] == " ok"


@pytest.mark.parametrize("name", ["url", "worker_url"])
@pytest.mark.parametrize("in_query", [False, True])
async def test_the_older_routes(rig, worker, name, in_query):
    router = await rig.router()
    where = (f"?{name}={worker.url}", None) if in_query else ("", {name: worker.url})
    for _ in range(2):
        added = (await router.post("/add_worker" + where[0], where[1])).ok
        assert (added["status"], added["worker_urls"]) == ("success", {worker.url: 0})
    for _ in range(2):
        assert (await router.post("/remove_worker" + where[0], where[1])).ok["worker_urls"] == {}


@pytest.mark.parametrize("body", [{}, {"url": "ftp://127.0.0.1"}, {"url": "http://"}, {"url": 5}])
async def test_a_bad_registration_is_refused(router, body):
    assert (await router.post("/workers", body)).status == 400


async def test_a_workers_runtime_config_is_shown(rig):
    info = {"max_prefill_tokens": 16384, "dp_size": 2, "tool_call_parser": "qwen25", "tp_size": 4}
    router = await rig.router(await rig.worker(version="3", info=info))
    [found] = (await router.get("/workers")).ok["workers"]
    assert (found["weight_version"], found["worker_type"], found["is_healthy"]) == ("3", "regular", True)
    assert found["config"].items() >= {"max_running_requests": 256, "context_length": 2**18, "dp_size": 2}.items()
    assert (found["config"]["max_prefill_tokens"], found["config"]["extras"]) == (16384, {"tp_size": 4})
    (await router.request("DELETE", f"/workers/{found['id']}")).ok
    assert states(router) == []


async def test_a_4xx_is_not_the_workers_fault(router, worker):
    worker.context_length = 4
    answers = await asyncio.gather(*(router.send([500] * 10) for _ in range(50)))
    assert [answer.status for answer in answers] == [400] * 50
    assert (len(worker.received()), states(router)) == (50, ["healthy"])


async def test_a_paused_worker_is_not_ejected(rig, worker):
    router = await rig.router(worker, health_check_interval=0.01)
    await worker.http.post("/pause_generation", {})
    call = asyncio.ensure_future(router.generate("Q"))
    await until(lambda: len(worker.received("/ready")) > 40)  # Twenty minutes' worth, at the default interval.
    assert (states(router), worker.received("/health")) == (["paused"], [])
    await worker.http.post("/continue_generation", {})
    assert ((await call)["text"], len(worker.received())) == (" ok", 1)


async def test_a_dead_workers_requests_move(rig):
    doomed, other = await rig.worker(), await rig.worker()
    router = await rig.router(doomed, other)
    doomed.improvise = lambda generation: [HOLD]
    calls = asyncio.gather(*(router.generate(f"Q{number}") for number in range(8)))
    await until(lambda: doomed.running)
    await doomed.die()
    assert [reply["text"] for reply in await calls] == [" ok"] * 8
    assert (states(router), len(await router.rows())) == (["down", "healthy"], 8)


async def test_a_hung_workers_requests_move(rig):
    hung, other = await rig.worker(), await rig.worker()
    router = await rig.router(hung, health_check_interval=0.05, health_check_failure_threshold=1)
    hung.say(HOLD)
    call = asyncio.ensure_future(router.generate("Q"))
    await router.post("/workers", {"url": other.url})
    hung.awake.clear()
    assert (await call)["text"] == " ok"


async def test_a_full_queue_moves_the_request_unless_all_are_full(rig):
    workers = [await rig.worker(), await rig.worker()]
    router = await rig.router(*workers, policy="round_robin")
    full = {"object": "error", "message": "The request queue is full."}
    workers[0].answer(full, 503)
    assert await served_by(router, workers, 1) == [1, 1]
    for worker in workers:
        worker.answer(full, 503)
    assert (answer := await router.send("Q")).json == full
    assert (answer.status, states(router)) == (503, ["healthy"] * 2)


async def test_garbage_is_retried_a_bounded_number_of_times(router, worker):
    worker.routes["/generate"] = JSONResponse({"text": "no meta_info"})
    answer = await router.send("Q")
    assert (answer.status, worker.url in answer.message, len(worker.received())) == (502, True, 6)


@pytest.mark.parametrize("noticed", [False, True])
async def test_a_worker_that_restarts_stale_serves_nothing_until_it_catches_up(rig, noticed):
    workers = steady, restarted = await rig.worker(version="7"), await rig.worker(version="7")
    router = await rig.router(*workers, health_check_interval=0.02 if noticed else 30)
    await restarted.die()
    if noticed:
        await until(lambda: states(router)[1] == "down")
    await restarted.restart("default")
    if noticed:
        await until(lambda: states(router)[1] == "stale")
    await served_by(router, workers)
    assert await served_by(router, workers) == [8, 0]
    assert {span["version"] for row in await router.rows() for span in row["weight_versions"]} == {"7"}
    restarted.set_version("7")
    await until(lambda: states(router)[1] == "healthy")
    assert all(await served_by(router, (steady, restarted)))


async def test_workers_go_on_serving_while_an_update_reaches_them_one_by_one(rig):
    workers = [await rig.worker(version="1"), await rig.worker(version="1")]
    router = await rig.router(*workers)
    workers[0].set_version("2")
    await served_by(router, workers)
    assert all(await served_by(router, workers))


@pytest.mark.parametrize("registers_again", [False, True])
async def test_after_a_relaunch_version_0_is_the_newest(rig, registers_again):
    workers = [await rig.worker(version="400"), await rig.worker(version="400")]
    router = await rig.router(*workers)
    await router.generate("Q", "before")
    for worker in workers:
        await worker.die()
    for worker in workers:
        await worker.restart("0")
        if registers_again:
            await router.post("/workers", {"url": worker.url})
    await router.generate("Q", "after")
    assert [row["session_id"] for row in await router.rows(max_staleness=0)] == ["after"]
    assert all(await served_by(router, workers))
    assert ((stats := await router.stats())["weight_version"], stats["epoch"]) == ("0", 1)


async def test_a_worker_removed_and_added_again_during_a_request(router, worker):
    worker.say(HOLD, " a")
    call = asyncio.ensure_future(router.generate("Q"))
    await until(lambda: worker.running)
    await router.post("/remove_worker", {"url": worker.url})
    await router.post("/add_worker", {"url": worker.url})
    worker.released = True
    assert (await call)["text"] == " a"
    assert (await router.get("/workers")).ok["workers"][0]["load"] == 0


async def test_an_abort_by_rid_reaches_only_its_worker(rig):
    workers = [await rig.worker(), await rig.worker()]
    router = await rig.router(*workers)
    workers[0].improvise = workers[1].improvise = lambda generation: [HOLD]
    call = asyncio.ensure_future(router.generate("Q", rid="job"))
    await until(lambda: any(worker.running for worker in workers))
    (await router.post("/abort_request", {"rid": "job"})).ok
    await call
    assert [len(w.received("/abort_request")) for w in workers] == [len(w.received()) for w in workers]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/pause_generation", {"mode": "retract"}),
        ("/continue_generation", {}),
        ("/flush_cache", {}),
        ("/update_weight_version", {"new_version": "2"}),
        ("/update_weights_from_disk", {"model_path": "x", "weight_version": "2"}),
    ],
)
async def test_control_fans_out_and_names_the_worker_that_failed(rig, path, body):
    good, bad = await rig.worker(), await rig.worker()
    router = await rig.router(good, bad)
    assert (await router.post(path, body)).status == 200
    assert good.received(path) == bad.received(path) == [body]
    assert (await router.stats())["weight_version"] == ("2" if "update" in path else "default")
    bad.routes[path] = JSONResponse({"message": "x" * 100_000}, 500)
    answer = await router.post(path, body)
    assert (answer.status, bad.url in answer.message, good.url in answer.message) == (502, True, False)
    assert len(answer.content) < 1000


async def test_engine_metrics_are_labelled_by_worker(rig):
    workers = [await rig.worker(), await rig.worker()]
    text = (await (await rig.router(*workers)).get("/engine_metrics")).content.decode()
    assert all(f'sglang:num_running_reqs{{worker_addr="{worker.url}"}} 0' in text for worker in workers)


class Stamp:
    def __init__(self, app, router):
        self.app, self.router = app, router

    async def __call__(self, scope, receive, send):
        if scope.get("path") == "/stamp":
            tokens, _, mask = self.router.radix_tree.retrieve_from_text("Q ok")
            return await JSONResponse([self.router.args.note, len(tokens), mask])(scope, receive, send)
        await self.app(scope, receive, send)


async def test_a_trainers_namespace_and_plug_in(rig, worker):
    paths = ["slime.router.middleware_hub.radix_tree_middleware.RadixTreeMiddleware", "tests.fleet.test_fleet.Stamp"]
    args = Namespace(
        hf_checkpoint=models.smol(),
        sglang_router_port=None,
        slime_router_timeout=None,
        rollout_health_check_interval=30,
        slime_router_middleware_paths=paths,
        note="hello",
        data_dir="/the/trainers/own",
    )
    router = await rig.router(args=args)
    await router.post("/workers", {"url": worker.url})
    await router.generate("Q")
    assert (await router.get("/stamp")).ok == ["hello", 3, [0, 1, 1]]
    with pytest.raises(RouterError, match=r"no\.such\.Class"):
        SlimeRouter(Namespace(slime_router_middleware_paths=["no.such.Class"]))


async def test_the_middleware_works_in_another_app(rig, router, worker):
    app = Starlette()
    app.add_middleware(RadixTreeMiddleware, router=router.router)
    other = rig.http((await rig.serve(Served(app))).url)
    assert (await other.generate("Q"))["text"] == " ok"
    assert ((await other.get("/stats")).status, len(await router.rows())) == (404, 1)


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        (JSONResponse({"detail": "Not Found"}, 404), "not an SGLang server"),
        (JSONResponse({}), "not an SGLang server"),
        (JSONResponse({"error": "Unauthorized"}, 401), "--worker-api-key"),
        (RedirectResponse("/elsewhere"), "redirects"),
    ],
)
async def test_a_server_must_prove_that_it_is_a_worker(rig, worker, answer, problem):
    async def stranger(scope, receive, send):
        await (answer if scope["type"] == "http" else Starlette())(scope, receive, send)

    router = await rig.router(worker)
    await router.post("/workers", {"url": (await rig.serve(Served(stranger))).url})
    real, other = (await router.get("/workers")).ok["workers"]
    assert (real["problem"], other["is_healthy"], problem in other["problem"]) == (None, False, True)
    assert await served_by(router, [worker]) == [8]


@pytest.mark.parametrize("answer", [JSONResponse({}, 404), RedirectResponse("/elsewhere")])
async def test_requests_move_when_something_else_takes_a_workers_port(rig, answer):
    workers = taken, _ = await rig.worker(), await rig.worker()
    router = await rig.router(*workers)
    taken.routes |= dict.fromkeys(("/generate", "/model_info", "/get_model_info"), answer)
    assert (await served_by(router, workers))[1] == 8


async def test_control_routes_get_the_workers_admin_key(rig, worker):
    router = await rig.router(worker, worker_api_key="plain", worker_admin_key="admin")
    await router.generate("Q")
    guarded = ("/flush_cache", "/abort_request", "/update_weights_from_tensor")
    for path in (*guarded, "/tokenize"):
        await router.post(path, {"abort_all": True})
    keys = {(path, headers[b"authorization"]) for path, _, headers in worker.calls}
    assert {path for path, key in keys if key == b"Bearer admin"} == set(guarded)
    assert {path for path, key in keys if key == b"Bearer plain"} >= {"/generate", "/model_info", "/tokenize"}


async def test_a_worker_with_another_tokenizer_gets_only_ids(rig):
    workers = same, other = await rig.worker(), await rig.worker()
    other.routes["/tokenize"] = JSONResponse({"tokens": [1, 2, 3]})
    router = await rig.router(*workers, policy="round_robin")
    for _ in range(2):
        await router.generate("Q")
        (await router.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "Q"}]})).ok
        await router.generate("Q", params={"max_new_tokens": 0})
    assert other.received() == []
    await router.post("/remove_worker", {"url": same.url})
    answer = await router.send("Q")
    assert (answer.status, "tokenizer" in answer.message) == (503, True)
    await router.generate([500])


FOR_ALL = ["update_weights_from_distributed", "begin_weight_update", "end_weight_update", "load_lora_adapter",
           "unload_lora_adapter", "release_memory_occupation", "resume_memory_occupation"]  # fmt: skip
FOR_ONE = ["update_weights_from_tensor", "update_weights_from_ipc", "init_weights_update_group", "new_weights_route"]


async def test_no_route_changes_just_one_worker_in_silence(rig, caplog):
    workers = [await rig.worker() for _ in range(3)]
    for worker in workers:
        worker.routes |= {f"/{name}": JSONResponse({"success": True}) for name in (*FOR_ALL, *FOR_ONE, "novel")}
    router, alone = await rig.router(*workers), await rig.router(workers[0])
    for name in FOR_ALL:
        assert (await router.post(f"/{name}", {"a": 1})).ok == {"success": True}
        assert [worker.received(f"/{name}") for worker in workers] == [[{"a": 1}]] * 3
    (await router.get("/release_memory_occupation")).ok
    assert [len(worker.received("/release_memory_occupation")) for worker in workers] == [2] * 3
    for name in FOR_ONE:
        answer = await router.post(f"/{name}", {})
        assert (answer.status, "GET /workers" in answer.message) == (400, True)
        assert not any(worker.received(f"/{name}") for worker in workers)
        (await alone.post(f"/{name}", {})).ok
    (await router.post("/novel", {})).ok
    assert "'/novel' goes to only one of the 3 workers" in caplog.text


async def sessions(router, **query):
    return [row["session_id"] for row in await router.rows(**query)]


async def test_staleness_goes_by_the_version_that_the_workers_have_now(rig):
    worker = await rig.worker(version="1")
    router = await rig.router(worker)
    await router.generate("Q", "old")
    await worker.http.post("/update_weight_version", {"new_version": "2"})
    assert (await sessions(router, max_staleness=0), await sessions(router, max_staleness=1)) == ([], ["old"])


@pytest.mark.parametrize("given", ["7", "8"])
@pytest.mark.parametrize("router_restarts", [False, True])
async def test_an_outage_is_not_a_relaunch(rig, tmp_path, given, router_restarts):
    worker = await rig.worker(version="7")
    router = await rig.router(worker, data_dir=str(tmp_path))
    await router.generate("Q", "before")
    await worker.die()
    await worker.restart("default")
    await router.generate("Q", "during")  # It could be a relaunch, so it serves at once.
    assert await sessions(router, max_staleness=0) == ["during"]
    if router_restarts:
        await router.stop()
        router = await rig.router(worker, data_dir=str(tmp_path))
    worker.set_version(given)
    await router.generate("Q", "after")
    assert await sessions(router, max_staleness=1) == await sessions(router, min_version="7") == ["before", "after"]
    assert (await router.stats())["epoch"] == 0


async def test_a_discarded_version_and_the_new_one_of_that_name_differ(rig):
    worker = await rig.worker(version="6")
    router = await rig.router(worker)
    await router.generate("Q", "discarded")
    await worker.die()
    await worker.restart("default")
    for version in ("default", "5", "6"):
        worker.set_version(version)
        await router.generate("Q", version)
    spans = [row["weight_versions"][0] for row in await router.rows()]
    assert [span.get("epoch", 0) for span in spans if span["version"] == "6"] == [0, 1]
    assert await sessions(router, max_staleness=0) == ["6"]


async def test_registrations_outlive_a_restart(rig, tmp_path):
    flagged, kept, removed = [await rig.worker() for _ in range(3)]
    router = await rig.router(flagged, data_dir=str(tmp_path))
    (await router.post("/workers", {"url": kept.url, "worker_type": "prefill", "bootstrap_port": 9123})).ok
    (await router.post("/add_worker", {"url": removed.url})).ok
    (await router.post("/remove_worker", {"url": removed.url})).ok
    await router.stop()
    [found] = (await (await rig.router(data_dir=str(tmp_path))).get("/workers")).ok["workers"]
    assert (found["url"], found["worker_type"], found["bootstrap_port"]) == (kept.url, "prefill", 9123)


async def test_a_request_on_a_removed_worker_that_hangs_is_moved(rig):
    hung, other = await rig.worker(), await rig.worker()
    router = await rig.router(hung, health_check_interval=0.05, health_check_failure_threshold=1)
    hung.say(HOLD)
    call = asyncio.ensure_future(router.generate("Q"))
    await until(lambda: hung.running)
    await router.post("/workers", {"url": other.url})
    await router.post("/remove_worker", {"url": hung.url})
    await asyncio.sleep(0.2)
    hung.awake.clear()
    assert (await asyncio.wait_for(call, 20))["text"] == " ok"


@pytest.mark.parametrize("stream", [False, True])
async def test_the_router_decodes_for_a_worker_without_a_tokenizer(rig, stream):
    worker = await rig.worker(info={"skip_tokenizer_init": True})
    worker.edit = lambda reply, generation: reply.pop("text")
    router = await rig.router(worker)
    answer = await router.send("Q", stream=stream)
    assert (answer.events[-1] if stream else answer.ok)["text"] == " ok"
    answer = await router.post(
        "/v1/chat/completions", {"messages": [{"role": "user", "content": "Q"}], "stream": stream}
    )
    parts = (
        [event["choices"][0]["delta"] for event in answer.events] if stream else [answer.ok["choices"][0]["message"]]
    )
    assert "".join(part.get("content", "") for part in parts) == " ok"
