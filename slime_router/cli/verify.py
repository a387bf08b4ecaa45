"""`verify`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter
from rich.console import Console
from rich.progress import track
from rich.table import Table

from slime_router.core.errors import RouterError
from slime_router.core.extras import require
from slime_router.core.urls import base_url
from slime_router.training import verify as verifying
from slime_router.training.formats import read_rows
from slime_router.training.scorers import ModelScorer, worker_scorer


def verify(
    file: Path,
    /,
    *,
    model: str | None = None,
    worker_url: str | None = None,
    adapter: str | None = None,
    tolerance: float | None = None,
    weight_version: str | None = None,
    device: str | None = None,
    device_map: str | None = None,
    dtype: Literal["float32", "bfloat16", "float16", "auto"] = "float32",
    trust_remote_code: bool = False,
    worker_api_key: Annotated[str | None, Parameter(env_var="SLIME_ROUTER_WORKER_API_KEY")] = None,
) -> int:
    """Score an export again. Exits with 1 unless every recorded logprob is judged and agrees.

    Args:
        file: A JSONL or Parquet export.
        model: Score here, with this model name or folder.
        worker_url: Score on this worker.
        adapter: Judge only the turns of this LoRA adapter: its name on the worker, or with --model, NAME=FOLDER.
        tolerance: The largest gap allowed for any token. Default: allow what the rounding of 16-bit weights explains.
        weight_version: Judge only the tokens of this version.
        device: Torch device for --model. Default: a GPU if there is one.
        device_map: Spread --model over devices, as transformers does for `auto` or `balanced`.
        dtype: The type in which --model is loaded. `auto` is the checkpoint's own.
        trust_remote_code: Let the model run its own code.
        worker_api_key: Key to send to the worker.
    """
    if (model is None) == (worker_url is None):
        raise RouterError("give either --model or --worker-url")
    file = file.expanduser()
    if not file.exists():
        raise RouterError(f"there is no file {file}")
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    progress = Console(stderr=True)
    with ExitStack() as stack:
        scorer: verifying.Scorer
        if model:
            require("torch", "torch", "--model")
            scorer = ModelScorer(model, device, trust_remote_code, adapter, dtype=dtype, device_map=device_map)
        else:
            scorer = stack.enter_context(worker_scorer(base_url(worker_url or ""), worker_api_key, adapter))
        rows = track(read_rows(file), "scoring", console=progress, transient=True, disable=not progress.is_terminal)
        report = verifying.verify(rows, scorer, weight_version)

        table = Table("version", "tokens", "mean gap", "largest gap")
        for version, gaps in report.by_version.items():
            table.add_row(version, str(gaps.tokens), f"{gaps.total / gaps.tokens:.1e}", f"{gaps.largest:.1e}")
        console.print(table)
        for gap in report.worst:
            console.print(
                f"gap {gap.size:.1e} at token {gap.position} of {gap.trajectory}: recorded {gap.recorded:.4f}, "
                f"scored {gap.scored:.4f}: {scorer.decode(gap.ids[:-1])!r} -> {scorer.decode(gap.ids[-1:])!r}"
            )
    for reason, count in report.unjudged.items():
        console.print(f"cannot judge {count} turn(s): {reason} (such as {', '.join(report.examples[reason])})")
    if not report.by_version:
        raise RouterError("no token could be judged")
    faults = report.faults(tolerance)
    for fault in faults:
        console.print(fault)
    verdict = "PASS"
    if faults:
        verdict = "FAIL"
    elif report.unjudged:
        verdict = f"INCOMPLETE, since {report.unjudged.total()} turn(s) that train were not judged"
    console.print(f"{verdict}: the largest gap is {report.largest:.1e}")
    return 0 if verdict == "PASS" else 1
