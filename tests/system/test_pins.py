"""Installed beside what each trainer pins."""

import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from slime_router.cli import launch
from tests.harness import ROOT

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]

UV = str(Path(sys.executable).with_name("uv"))
# From slime at 624b824, miles at 31f1ca961, and the packages of verl and TRL.
PINS = {
    "slime": ["sglang==0.5.15.post1", "transformers==5.12.1", "sglang-router>=0.3.0", "ray[default]", "openai-agents"],
    "miles": ["sglang==0.5.16", "transformers==5.12.1", "sglang-router>=0.2.3", "ray[default]", "httpx[http2]"],
    "verl-vllm": ["verl[vllm]==0.9.1"],
    "verl-sglang": ["verl[sglang]==0.9.1"],
    "trl": ["trl[vllm]==1.21.0"],
}
OVERRIDES = {"verl-sglang": "transformers==5.9.0"}  # verl's own pin, which its SGLang's contradicts.
TOOL = {"type": "function", "function": {"name": "look"}}


@pytest.mark.parametrize("trainer", PINS)
def test_it_changes_none_of_a_trainers_versions_and_serves_there(tmp_path, trainer):
    def uv(*arguments):
        subprocess.run([UV, "--quiet", "--system-certs", *arguments], cwd=tmp_path, check=True)

    (tmp_path / "pins.in").write_text("\n".join(PINS[trainer]))
    (tmp_path / "overrides.txt").write_text(OVERRIDES.get(trainer, ""))
    resolving = ["--overrides", "overrides.txt", "--prerelease", "allow", "--python", sys.executable]
    uv("pip", "compile", "pins.in", "--output-file", "theirs.txt", *resolving)
    uv("venv", "--python", sys.executable, "venv")
    uv("pip", "install", "--python", "venv", "--constraints", "theirs.txt", "--requirements", ROOT / "pyproject.toml")

    python = [str(tmp_path / "venv/bin/python"), "-m", "slime_router"]
    subprocess.run([python[0], "-c", "import slime_router.integrations.slime"], cwd=ROOT, check=True)
    with (
        launch.Process([*python, "worker", "--engine", "echo"], cwd=ROOT) as worker,
        launch.Process([*python, "serve", "--worker-urls", worker.wait().url], cwd=ROOT) as router,
        httpx.Client(base_url=router.wait().url, trust_env=False, timeout=120) as http,
    ):
        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
        assert http.post("/v1/chat/completions", json=chat).json()["choices"][0]["message"]["content"] == "system"
        assert len(http.get("/trajectories").json()["trajectories"]) == 1
        with_tool = http.post("/v1/chat/completions", json=chat | {"tools": [TOOL]})
        assert with_tool.status_code == 200 if trainer == "trl" else "transformers 5.15" in with_tool.text
