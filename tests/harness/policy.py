"""What real SGLang and real vLLM must both show of the policy. Their test files call these with their servers."""

import asyncio
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from slime_router.cli import app
from slime_router.core.config import SMALL_MODEL
from slime_router.models.model import model_folder
from slime_router.training.scorers import ModelScorer
from slime_router.training.verify import verify

# Longer than one of vLLM's blocks, so that it is cached.
SYSTEM_PROMPT = "<|im_start|>system\n" + "You answer briefly, and in plain words. " * 8 + "<|im_end|>\n"


def original_weights():
    return model_folder(SMALL_MODEL, ["*.json", "*.safetensors"])


def changed_weights(folder, name, factor):
    changed = shutil.copytree(original_weights(), folder)
    tensors = load_file(changed / "model.safetensors")
    tensors[name] *= factor
    save_file(tensors, changed / "model.safetensors", {"format": "pt"})
    return changed


async def verified(router, folder, *flags):
    """By the commands that a user would run. Returns the exit status."""
    await asyncio.to_thread(app, ["export", "--url", router.url, "--out", str(folder / "rows.jsonl")])
    return await asyncio.to_thread(app, ["verify", str(folder / "rows.jsonl"), *map(str, flags)])


async def check_that_new_weights_read_no_old_kv(router, loader, folder):
    """`loader` takes `/update_weights_from_disk`. The weights that change are those that make the first layers' KV."""
    changed = changed_weights(folder / "changed", "model.layers.1.self_attn.v_proj.weight", 3)

    async def load(path, version, flush):
        body = {"model_path": str(path), "weight_version": version, "flush_cache": flush}
        (await loader.post("/update_weights_from_disk", body)).ok

    async def play(session):
        for salt in ({}, {"extra_key": "mine"}):
            await router.generate(f"{SYSTEM_PROMPT}{session}:", session, params={"max_new_tokens": 8}, **salt)

    await load(original_weights(), "11", flush=True)
    await play("before")
    try:
        await load(changed, "12", flush=False)
        await play("after")
    finally:
        await load(original_weights(), "13", flush=True)
    assert await verified(router, folder, "--model", changed, "--weight-version", 12) == 0
    report = await asyncio.to_thread(verify, await router.rows(), ModelScorer(str(changed), "cpu", False))
    gaps = {label: gaps.largest for label, gaps in report.by_version.items()}
    print("largest gaps to the new weights:", gaps)
    assert gaps["12"] < 1e-3 < gaps["12 on the KV of 11"], "with a client's own salt, the old KV is read"


async def check_teacher(rig, student, teacher, weights):
    """`teacher` has these weights. Returns the share of a rollout's tokens that it had to read for scoring them."""
    router = rig.http((await rig.router(worker_urls=(student.url, f"teacher={teacher.url}"))).url)
    await router.open(
        "s", teacher="teacher", teacher_top_k=3, sampling_params={"max_new_tokens": 6, "ignore_eos": True}
    )
    texts = [SYSTEM_PROMPT]
    for question in ("One?", "Two?", "Three?"):
        texts.append(texts[-1] + question + (await router.generate(texts[-1] + question, "s"))["text"] + "\n")
    await router.generate(texts[1] + "Or else?", "s")
    await router.reward(0, session_id="s")
    rows = (await router.page(finished=True, wait=100))["trajectories"]
    model = await asyncio.to_thread(AutoModelForCausalLM.from_pretrained, weights, dtype=torch.float32)
    gaps, from_student = [], []
    for row in rows:
        with torch.no_grad():
            logprobs = model(torch.tensor([row["tokens"]])).logits[0].log_softmax(-1)
        for at in (at for at, bit in enumerate(row["loss_mask"]) if bit):
            gaps.append(abs(logprobs[at - 1, row["tokens"][at]].item() - row["teacher_logp"][at]))
            best = logprobs[at - 1].topk(3)
            assert (row["teacher_top_ids"][at], row["teacher_top_logp"][at]) == (
                best.indices.tolist(),
                pytest.approx(best.values.tolist(), abs=1e-3),
            )
            from_student.append(abs(row["rollout_logp"][at] - row["teacher_logp"][at]))
    print(f"{len(gaps)} tokens in {len(rows)} rows are at most {max(gaps):.1e} from transformers")
    assert (len(rows) > 1, max(gaps) < 1e-3, max(from_student) > 0.01) == (True, True, True)
    counts = (await router.stats())["frozen_models"]["teacher"]
    print(counts, [len(row["tokens"]) for row in rows])
    return (counts["prompt_tokens"] - counts["cached_tokens"]) / sum(len(row["tokens"]) for row in rows)
