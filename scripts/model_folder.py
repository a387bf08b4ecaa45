"""Print the folder of a model, after fetching whatever an engine needs and the cache lacks.

The engine scripts run this with their own Python. Given a name instead of a folder, an engine asks the hub for
optional files at every start.
"""

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

FILES = ["*.json", "*.safetensors", "*.jinja", "merges.txt", "tokenizer.model"]


def model_folder(name: str) -> str:
    if Path(name).is_dir():
        return name
    # The cache cannot be trusted to name the commit: a program that loaded only the weights may have left `main` at
    # a snapshot without a tokenizer. Nor can a mirror's listing, which may be ahead of the files that it serves.
    commit = Path(hf_hub_download(name, "config.json")).parent.name
    return snapshot_download(name, revision=commit, allow_patterns=FILES)


if __name__ == "__main__":
    print(model_folder(sys.argv[1]))
