"""`slime-router export`."""

import asyncio
import json
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from slime_router import RouterError
from slime_router.cli import app
from tests.harness import ROOT
from tests.harness.oracle import trained
from tests.harness.worker import ABORT, EXPERT_LAYERS, EXPERT_TOP_K, experts_for

pytestmark = pytest.mark.sockets


@pytest.fixture
async def router(rig, worker, tmp_path):
    """An old rollout that goes on at version 3, a forked one, and an aborted one."""
    router = await rig.router(worker, data_dir=str(tmp_path / "data"))
    worker.set_version("1")
    await router.generate("Q:", "old", return_routed_experts=True)
    worker.set_version("3")
    await router.generate("Q: ok<|im_end|>A:", "old", return_routed_experts=True)
    for prompt in ("Q:", "Q: ok a", "Q: ok b"):
        await router.generate(prompt, "forked")
    worker.say(" cut", ABORT)
    await router.generate([500], "aborted")
    await router.reward(1, session_id="old", group_id="g", metadata={"task": 7})
    await router.reward(0, session_id="forked", group_id="h")
    return router


@pytest.fixture(params=["--url", "--data-dir"])
def export(router, tmp_path, request):
    async def export(*flags):
        source = router.url if request.param == "--url" else tmp_path / "data"
        await asyncio.to_thread(app, ["export", request.param, *map(str, (source, "--out", tmp_path / "out", *flags))])
        return tmp_path / "out"

    return export


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


async def test_jsonl_has_the_rows_of_the_route(router, export):
    assert lines(await export()) == await router.rows(status="completed,truncated")
    assert lines(await export("--include", "aborted", "trimmed")) == await router.rows()


@pytest.mark.parametrize(
    ("flags", "sessions"),
    [
        (["--session-id", "old"], ["old"]),
        (["--group-id", "h"], ["forked"] * 2),
        (["--rewarded", "--include", "aborted"], ["old", "forked", "forked"]),
        (["--min-version", "2"], ["forked"] * 2),
        (["--max-staleness", "1"], ["forked"] * 2),
        (["--max-staleness", "2"], ["old", "forked", "forked"]),
        (["--per-turn"], ["old"] * 2 + ["forked"] * 3),
    ],
)
async def test_filters(rig, export, flags, sessions):
    rows = lines(await export(*flags))
    assert [row["session_id"] for row in rows] == sessions
    assert all(rig.check(row) for row in rows)


async def test_stale_tokens_can_be_masked_and_a_turn_row_trains_only_its_turn(export, worker):
    one_reply = [*worker.ids(" ok"), worker.eos]
    [row] = lines(await export("--session-id", "old", "--max-staleness", "1", "--mask-stale"))
    assert (trained(row), row["loss_mask"][-2:]) == (one_reply, [1, 1])
    assert list(map(trained, lines(await export("--session-id", "old", "--per-turn")))) == [one_reply] * 2


@pytest.mark.parametrize("reader", ["pyarrow", "datasets"])
async def test_parquet_opens_with_the_rows_of_the_router(router, export, tmp_path, reader):
    path, rows = await export("--format", "parquet"), await router.rows(status="completed")
    if reader == "pyarrow":
        table = pq.read_table(path).to_pylist()
    else:
        pytest.importorskip("pyarrow", "24", "datasets needs a newer pyarrow than the oldest that we allow")
        import datasets

        table = datasets.Dataset.from_parquet(str(path), cache_dir=str(tmp_path / "cache")).to_list()
    for row in rows:
        row["weight_versions"] = [
            {"through": None, "kv_version": None, "epoch": None} | span for span in row["weight_versions"]
        ]
    for name in ("id", "tokens", "loss_mask", "rollout_logp", "weight_versions", "reward"):
        assert [found[name] for found in table] == [row[name] for row in rows]


async def test_the_slime_file_loads_with_torch(router, export):
    assert len(torch.load(await export("--format", "slime", "--groups-by-id"))["samples"]) == 3
    path = await export(
        "--format", "slime", "--groups-by-id", "--step", 9, "--routed-experts", "--experts-top-k", EXPERT_TOP_K
    )
    content, row = torch.load(path, weights_only=False), (await router.rows())[0]
    sample, size = content["samples"][0], len(row["tokens"])
    assert (content["rollout_id"], [found["rollout_id"] for found in content["samples"]]) == (9, [0, 1, 1])
    assert (sample["tokens"], sample["response_length"], sample["prompt"]) == (row["tokens"], size - 2, "Q:")
    assert (sample["loss_mask"], sample["rollout_log_probs"]) == (row["loss_mask"][2:], row["rollout_logp"][2:])
    assert (sample["weight_versions"], sample["reward"], sample["metadata"]) == (["1", "3"], 1, {"task": 7})
    assert sample["rollout_routed_experts"].shape == (size - 1, EXPERT_LAYERS, EXPERT_TOP_K)
    assert sample["rollout_routed_experts"].astype(np.int32).tobytes() == experts_for(row["tokens"])


async def test_verl_and_trl(router, export):
    row = (await router.rows())[0]
    expected = [row["tokens"][:2], row["tokens"][2:], row["loss_mask"][2:], row["rollout_logp"][2:], 1]
    verl = lines(await export("--format", "verl"))[0]
    assert [
        verl[n] for n in ("prompt_ids", "response_ids", "response_mask", "response_logprobs", "reward_score")
    ] == expected
    assert (verl["extra_fields"]["min_global_steps"], verl["extra_fields"]["max_global_steps"]) == (1, 3)
    [trl] = lines(await export("--format", "trl", "--groups-by-id"))
    assert [trl[name][0] for name in ("prompt_ids", "completion_ids", "env_mask", "logprobs", "reward")] == expected
    assert {len(column) for column in trl.values()} == {3}


async def test_a_cursor_file_takes_each_rollout_once_and_a_failed_export_changes_nothing(router, export, tmp_path):
    flags = ("--cursor-file", tmp_path / "cursor", "--include", "aborted")
    (tmp_path / "out").write_text("before")
    with pytest.raises(RouterError, match="--experts-top-k"):
        await export(*flags, "--format", "slime", "--groups-by-id", "--routed-experts")
    assert ((tmp_path / "out").read_text(), sorted(path.name for path in tmp_path.iterdir())) == (
        "before",
        ["data", "out"],
    )
    assert [len(lines(await export(*flags))) for _ in range(2)] == [3, 0]
    await router.reward(0, session_id="aborted")
    assert [row["session_id"] for row in lines(await export(*flags))] == ["aborted"]


async def test_the_script_is_the_same_command(router, tmp_path):
    script = ROOT / "scripts/export_trajectories.py"
    command = [sys.executable, script, "--data-dir", tmp_path / "data", "--out", tmp_path / "out"]
    await asyncio.to_thread(subprocess.run, command, check=True)
    assert len(lines(tmp_path / "out")) == 3


@pytest.fixture
async def groups(rig, worker, tmp_path):
    """Rewards rollouts with these group ids, in this order, and gives a function that exports them."""
    router = await rig.router(worker)

    async def export(group_ids, *flags, name="grouped", **reward):
        for number, group_id in enumerate(group_ids):
            await router.generate("Q:", f"s{number}")
            await router.reward(number, session_id=f"s{number}", group_id=group_id, **reward)
        command = ["export", "--url", router.url, "--out", str(tmp_path / name), *map(str, flags)]
        await asyncio.to_thread(app, command)
        return tmp_path / name

    export.router = router
    return export


async def test_slime_and_trl_get_each_group_in_one_piece(groups, capsys):
    samples = torch.load(await groups(["x", 0, "y", "x", 0, "y"], "--format", "slime"))["samples"]
    assert [sample["reward"] for sample in samples] == [0, 3, 1, 4, 2, 5]
    assert [sample["group_index"] for sample in samples] == [1, 1, 0, 0, 2, 2]
    assert [sample["index"] for sample in samples] == list(range(6))
    [trl] = lines(await groups([], "--format", "trl"))
    assert (trl["reward"], trl["group_id"]) == ([0, 3, 1, 4, 2, 5], ["x", "x", 0, 0, "y", "y"])
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(("trainer", "remedy"), [("slime", "--custom-reward-post-process-path"), ("trl", "group_id")])
@pytest.mark.parametrize("problem", ["incomplete", "forked", "no group_id"])
async def test_groups_that_position_cannot_find_are_refused(groups, trainer, remedy, problem):
    if problem == "forked":
        await groups.router.generate("Another start:", "s0")
    group_ids = {"incomplete": "xxy", "forked": "xxyy", "no group_id": [None, None]}[problem]
    with pytest.raises(RouterError, match=f"{problem}.*--groups-by-id.*{remedy}"):
        await groups(group_ids, "--format", trainer)
    assert (await groups([], "--format", trainer, "--groups-by-id")).exists()


async def test_what_slimes_loader_would_crash_on_is_dealt_with_at_export(groups):
    samples = torch.load(await groups("xx", "--format", "slime", metadata=[1]))["samples"]
    assert [sample["metadata"] for sample in samples] == [{"value": [1]}] * 2
    await groups.router.generate("Q:", "unrewarded")
    with pytest.raises(RouterError, match=r"no reward.*--rewarded"):
        await groups([], "--format", "slime", "--groups-by-id")


async def test_slime_gets_top_p_data_with_empty_ranges_where_nothing_trains(groups, worker, capsys):
    def patched(reply, generation):
        reply["meta_info"]["top_p_token_ids"] = [kept for token in generation.output for kept in (token, 7)]
        reply["meta_info"]["top_p_token_offsets"] = list(range(0, 2 * len(generation.output) + 1, 2))

    worker.edit = patched
    sampled = [*worker.say(" a", ABORT), *worker.say(" b"), worker.eos, *worker.say(" c"), worker.eos]
    for prompt in ("Q:", "Q: a b<|im_end|>A:"):
        await groups.router.generate(prompt, "s", params={"top_p": 0.9})
    await groups.router.reward(1, session_id="s", group_id=0)
    [sample] = torch.load(await groups([], "--format", "slime"))["samples"]
    assert sample["rollout_top_p_token_ids"] == [kept for token in sampled for kept in (token, 7)]
    assert sample["rollout_top_p_token_offsets"] == [0, 2, 4, 6, 6, 6, 8, 10]
    assert capsys.readouterr().err == ""
    worker.edit = lambda reply, generation: None
    await groups.router.request("DELETE", "/sessions/s")
    await groups.router.generate("Q: a b<|im_end|>A: c<|im_end|>B:", "s", params={"top_p": 0.9})
    await groups.router.reward(1, session_id="s", group_id=0)
    with pytest.raises(RouterError, match="return_sampling_mask"):
        await groups([], "--format", "slime")
    assert len(torch.load(await groups([], "--format", "slime", "--allow-missing-masks"))["samples"]) == 1


async def test_verl_gets_its_experts_as_arrays(groups):
    reply = await groups.router.generate([500, 501], "s", return_routed_experts=True)
    flags = ("--format", "verl", "--routed-experts", "--experts-top-k", EXPERT_TOP_K)
    [output] = torch.load(await groups([], *flags, name="verl.pt"), weights_only=False)["samples"]
    assert output["routed_experts"].shape == (3, EXPERT_LAYERS, EXPERT_TOP_K)
    assert output["routed_experts"].tobytes() == experts_for([500, 501, *reply["output_ids"]])
    with pytest.raises(RouterError, match=r"\.pt"):
        await groups([], *flags)


@pytest.mark.parametrize(("version", "step"), [("7", 7), ("step-12", 12), ("default", 0)])
async def test_verl_gets_the_number_in_a_version(groups, worker, version, step):
    worker.set_version(version)
    [output] = lines(await groups("x", "--format", "verl"))
    assert (output["extra_fields"]["min_global_steps"], output["extra_fields"]["reward_extra_info"]) == (step, {})


async def test_verl_is_not_given_a_version_without_a_number(groups, worker):
    worker.set_version("best")
    with pytest.raises(RouterError, match="no number"):
        await groups("x", "--format", "verl")
