import asyncio
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from fastapi import FastAPI, Response

from tests.harness import models
from tests.harness.serving import Served

SERVED, NEWER = "a" * 40, "b" * 40


@pytest.mark.sockets
async def test_a_model_loads_from_a_mirror_whose_listing_is_ahead_of_its_files(rig, tmp_path):
    files = {path.name: path.read_bytes() for path in Path(models.letters()).iterdir()} | {"config.json": b"{}"}
    mirror = FastAPI()

    @mirror.get("/api/models/us/tiny")
    @mirror.get("/api/models/us/tiny/revision/{revision}")
    def listing(revision: str = "main"):
        siblings = [{"rfilename": name} for name in files]
        return {"id": "us/tiny", "sha": NEWER if revision == "main" else revision, "siblings": siblings}

    @mirror.get("/api/models/us/tiny/tree/{revision}")
    def tree():
        return [{"type": "file", "path": name, "size": len(content), "oid": name} for name, content in files.items()]

    @mirror.api_route("/us/tiny/resolve/{revision}/{name}", methods=["GET", "HEAD"])
    def file(revision: str, name: str):
        if revision == NEWER:
            return Response(status_code=404)
        return Response(files[name], headers={"X-Repo-Commit": SERVED, "ETag": hashlib.sha1(files[name]).hexdigest()})

    served = await rig.serve(Served(mirror))
    environment = os.environ | {"HF_ENDPOINT": served.url, "HF_HUB_CACHE": str(tmp_path), "NO_PROXY": "*"}
    program = "from slime_router.models.model import load_model; assert load_model('us/tiny').vocab_size == 257"
    await asyncio.to_thread(subprocess.run, [sys.executable, "-c", program], env=environment, check=True)
