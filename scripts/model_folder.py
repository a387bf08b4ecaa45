"""Print the folder of a model, after fetching whatever an engine needs and the cache lacks.

An engine is given a folder because, given a name, it asks the hub for optional files at every start.
This runs in the engine's own environment, so it cannot call `slime_router.models.model.model_folder`.
"""

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

FILES = ["*.json", "*.safetensors", "*.jinja", "merges.txt", "tokenizer.model"]


def model_folder(name: str) -> str:
    if Path(name).is_dir():
        return name
    # Take the commit from a file that the hub serves. The cache's `main` may name a snapshot that has only weights,
    # and a mirror's listing may name a commit whose files it does not have yet.
    commit = Path(hf_hub_download(name, "config.json")).parent.name
    return snapshot_download(name, revision=commit, allow_patterns=FILES)


if __name__ == "__main__":
    print(model_folder(sys.argv[1]))
