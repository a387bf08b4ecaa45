import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from slime_router.core.config import SMALL_MODEL
from tests.harness import ROOT

pytestmark = pytest.mark.slow


def model_folder(name, **environment):
    command = [sys.executable, ROOT / "scripts" / "model_folder.py", name]
    return Path(subprocess.check_output(command, env=os.environ | environment, text=True).strip())


def test_an_engine_gets_a_tokenizer_though_the_cache_was_left_with_only_weights(tmp_path):
    hub, commit = tmp_path / "hub", "b" * 40
    cached = hub / f"models--{SMALL_MODEL.replace('/', '--')}"
    for file, content in {
        "refs/main": commit,
        f"snapshots/{commit}/config.json": "{}",
        f"snapshots/{commit}/model.safetensors": "",
    }.items():
        (cached / file).parent.mkdir(parents=True, exist_ok=True)
        (cached / file).write_text(content)

    folder = model_folder(SMALL_MODEL, HF_HUB_CACHE=str(hub))
    assert {"tokenizer.json", "tokenizer_config.json", "model.safetensors"} <= {file.name for file in folder.iterdir()}
    assert model_folder(SMALL_MODEL, HF_HUB_CACHE=str(hub), HF_HUB_OFFLINE="1") == folder
    shutil.rmtree(hub)


def test_a_folder_is_taken_as_it_is(tmp_path):
    assert model_folder(tmp_path, HF_HUB_OFFLINE="1") == tmp_path
