"""`check`."""

import asyncio
from typing import Annotated

import httpx
from cyclopts import Parameter

from slime_router.client import AsyncClient
from slime_router.core.errors import RouterError, one_line
from slime_router.training.worker_checks import Finding, WorkerCheck

REQUEST_SECONDS = 300


def check(
    *,
    url: str = "http://127.0.0.1:30000",
    admin_key: Annotated[str | None, Parameter(env_var="SLIME_ROUTER_ADMIN_KEY")] = None,
) -> int:
    """Play a few small rollouts on every worker, and exit with 1 if a run would give wrong rows.

    Nothing that it plays trains, and it changes no weights.

    Args:
        url: The router.
        admin_key: The router's admin key, if it has one.
    """
    try:
        findings = asyncio.run(_findings(url, admin_key))
    except httpx.TransportError as error:
        raise RouterError(f"the router at {url} does not answer: {one_line(error)}") from None
    failed = []
    for worker, by_name in findings.items():
        print(worker)
        for name, finding in by_name.items():
            print(f"  {finding.verdict:<5}{name}: {finding.text}")
            if finding.verdict == "FAIL":
                failed.append(f"{name} of {worker}")
    print(f"FAIL: {', '.join(failed)}" if failed else f"PASS: {len(findings)} worker(s)")
    return 1 if failed else 0


async def _findings(url: str, key: str | None) -> dict[str, dict[str, Finding]]:
    async with AsyncClient(url, api_key=key, timeout=REQUEST_SECONDS) as client:
        fleet = await client.request("GET", "/workers")
        if not fleet["workers"]:
            raise RouterError(f"the router at {url} has no worker")
        found = await asyncio.gather(*(WorkerCheck(client, one, fleet["policy"]).run() for one in fleet["workers"]))
    return {worker["url"]: findings for worker, findings in zip(fleet["workers"], found, strict=True)}
