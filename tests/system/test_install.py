"""Installed away from the checkout, as a user would."""

import shutil
import subprocess
import sys

import httpx
import pytest

from slime_router.cli import launch
from tests.harness import ROOT

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_serves_without_torch_and_runs_the_demo_with_it(tmp_path, source):
    def run(*command, cwd=tmp_path):
        return subprocess.check_output(command, cwd=cwd, text=True)

    copy = shutil.copytree(ROOT, tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "*.egg-info", "build"))
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, copy)
        [package] = tmp_path.glob("*.whl")
    else:
        for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.org commit -qm test"):
            run("git", *command.split(), cwd=copy)
        package = f"git+{copy.as_uri()}"
    run(sys.executable, "-m", "venv", "venv")
    pip, program = (str(tmp_path / "venv/bin" / name) for name in ("pip", "slime-router"))
    install = (pip, "install", "--quiet", "--no-compile", "--constraint", ROOT / "requirements.lock")
    run(*install, package)
    shutil.rmtree(copy)
    assert "torch==" not in run(pip, "freeze")

    with (
        launch.Process([program, "worker", "--engine", "echo"], cwd=tmp_path) as worker,
        launch.Process([program, "serve", "--worker-urls", worker.wait().url], cwd=tmp_path) as router,
        httpx.Client(base_url=router.wait().url, trust_env=False, timeout=120) as http,
    ):
        assert (
            http.post("/generate", json={"text": "Hi", "sampling_params": {"max_new_tokens": 1}}).json()["text"] == "Hi"
        )
        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
        assert http.post("/v1/chat/completions", json=chat).json()["choices"][0]["message"]["content"] == "system"
        assert all(http.get(f"/ui{name}").status_code == 200 for name in ("", "/viewer.js", "/viewer.css", "/icon.svg"))
    assert "[bench]" in subprocess.run([program, "bench"], cwd=tmp_path, capture_output=True, text=True).stderr

    if source == "git":  # Its files are the wheel's, and the demo takes minutes.
        return shutil.rmtree(tmp_path / "venv")
    run(*install, "torch")
    # As in a clone, the current folder has a package of the same name, which child processes must not import.
    (tmp_path / "slime_router").mkdir()
    (tmp_path / "slime_router/__init__.py").touch()
    assert "12 rollouts, 36 turns" in run(program, "demo")
    shutil.rmtree(tmp_path / "venv")
