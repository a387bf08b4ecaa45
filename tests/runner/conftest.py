import pytest

from slime_router.runner import player


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(player, "RETRY_SECONDS", 0)


@pytest.fixture
def ask(rig):
    async def ask(endpoint, prompt="Q", **fields):
        key = {"Authorization": f"Bearer {endpoint.api_key}"}
        return (await rig.http(endpoint.url).send(prompt, headers=key, **fields)).ok["text"]

    return ask
