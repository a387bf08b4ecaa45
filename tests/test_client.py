import asyncio
import sys

import pytest
import torch

from slime_router import AsyncClient, Client, RouterError, collate


@pytest.mark.sockets
async def test_the_blocking_client(rig, worker):
    router = await rig.router(worker, admin_key="admin")

    def use():
        with Client(router.url, api_key="admin") as client:
            with client.session("a/b c") as session:
                text = "Q:" + session.generate("Q:", sampling_params={"temperature": 1})["text"]
                found = session.retrieve(text, strict=True)
                session.reward(1, group_id="g")
            with client.session(delete=True) as session:
                session.generate(input_ids=[500])
            with pytest.raises(RouterError, match="empty") as raised:
                client.generate("")
            return found, list(client.trajectories(limit=1)), list(client.trajectories(finished=True)), raised.value

    found, [row], finished, error = await asyncio.to_thread(use)
    assert (row["session_id"], row["tokens"], row["reward"], error.status) == ("a/b c", found["tokens"], 1, 400)
    assert finished == [row]


async def test_the_async_client_and_collate(router):
    async with AsyncClient(router.url) as client:
        async with client.session() as session:
            await session.generate("A longer prompt")
            await session.reward(0.5)
        await client.generate("Q")
        rows = [row async for row in client.trajectories(limit=1)]
    batch = collate(rows, pad_token_id=7)
    assert batch["input_ids"].tolist() == [rows[0]["tokens"], rows[1]["tokens"] + [7, 7]]
    assert batch["attention_mask"].tolist() == [[1] * 5, [1, 1, 1, 0, 0]]
    assert batch["loss_mask"].tolist() == [[0, 0, 0, 1, 1], [0, 1, 1, 0, 0]]
    assert batch["rollout_logp"][0].tolist() == rows[0]["rollout_logp"]
    assert (batch["rewards"][0], torch.isnan(batch["rewards"][1])) == (0.5, True)


def test_collate_without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    rows = [{"tokens": [5, 6], "loss_mask": [0, 1], "rollout_logp": [0, -1]}]
    assert collate(rows, tensors="numpy")["input_ids"].tolist() == [[5, 6]]
    with pytest.raises(RouterError, match=r"\[torch\] extra"):
        collate(rows)
