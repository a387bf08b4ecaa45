"""What release 1453e9a offered must stay. Its surface is in `data/surface-1453e9a.json`, as `describe` gave it."""

import importlib
import inspect
import json

import pytest

from slime_router.cli import app
from tests.harness import DATA

RELEASED = DATA / "surface-1453e9a.json"
MODULES = ("slime_router", "slime_router.cluster", "radix")
COMMANDS = ("serve", "worker", "demo", "export", "verify", "bench")


def parameters(name, function):
    """Each with all that a caller can rely on: how it is passed, its place, and its default."""
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name.startswith("_"):
            continue
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes {parameter.name} at {place}"
        else:
            yield f"{name} takes {parameter.name} as {parameter.kind.description}"
        if parameter.default is not parameter.empty:
            yield f"{name} has {parameter.name}={parameter.default!r}"
        elif parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            yield f"{name} requires {parameter.name}"


def members(name, value):
    yield from parameters(name, value)
    if inspect.isclass(value):
        for member, found in inspect.getmembers(value):
            if member.startswith("_") and not member.endswith(("enter__", "exit__", "call__")):
                continue
            if inspect.isfunction(found):
                yield from parameters(f"{name}.{member}", found)
            elif isinstance(found, property):
                yield f"{name}.{member}"


def python_names():
    from slime_router.client import Session

    yield from members("slime_router.client.Session", Session)
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from members(f"{module.__name__}.{name}", getattr(module, name))


def flags():
    for command in COMMANDS:
        for argument in app[command].assemble_argument_collection():
            for name in argument.names:
                if name != "*":
                    yield f"{command} {name}"
                    yield from (f"{command} {name} {choice}" for choice in argument.get_choices() or ())


def fields(name, value):
    if isinstance(value, list):
        for item in value:
            yield from fields(f"{name}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{name}.{key}"
            yield from fields(f"{name}.{key}", item)


async def routes(router):
    for path, methods in (await router.get("/openapi.json")).ok["paths"].items():
        for method, operation in methods.items():
            yield f"{method} {path}"
            for parameter in operation.get("parameters", ()):
                yield f"{method} {path} {parameter['in']} {parameter['name']}"
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
            for name in body.get("schema", {}).get("properties", ()):
                yield f"{method} {path} body {name}"


async def describe(router):
    await router.generate("Q", "s", lora_path="adapter", image_data="cat.png", return_routed_experts=True)
    replies = {
        "reward": await router.reward(1, session_id="s"),
        "page": await router.page(finished=True, text=True, routed_experts=True),
        "retrieval": await router.retrieve("Q ok"),
        "stats": await router.stats(),
        "workers": (await router.get("/workers")).ok,
    }
    metrics = (await router.get("/metrics")).content.decode().splitlines()
    return {
        "python": sorted(set(python_names())),
        "flags": sorted(set(flags())),
        "routes": sorted({route async for route in routes(router)}),
        "fields": sorted({field for name, reply in replies.items() for field in fields(name, reply)}),
        "metrics": sorted({line.rpartition(" ")[0] for line in metrics if line.startswith("slime_router_")}),
    }


@pytest.mark.parametrize("part", ["python", "flags", "routes", "fields", "metrics"])
async def test_nothing_that_was_released_has_gone(router, part):
    released = json.loads(RELEASED.read_text())[part]
    assert released
    assert sorted(set(released) - set((await describe(router))[part])) == []


def test_no_released_function_requires_a_new_argument():
    released = set(json.loads(RELEASED.read_text())["python"])
    required = [line for line in python_names() if " requires " in line and line.split()[0] in released]
    assert [line for line in required if line not in released] == []
