"""The shape of the code. `lint-imports` checks the direction of imports."""

import ast
import re

import pytest

from slime_router.rollouts.model import Rollout
from tests.harness import ROOT

CORE = ("generate", "fleet", "rollouts", "export")
ENGINE_WORDS = (
    *("/generate", "/abort_request", "/model_info", "/server_info", "/ready", "/pause", "/tokenize", "/inference/"),
    *("meta_info", "output_ids", "output_token_logprobs", "return_logprob", "lora_path", "bootstrap_room", "choices"),
)


def strings_in(path):
    """Other than docstrings."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = [node.value for node in nodes if isinstance(node, ast.Expr)]
    constants = [node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    return [repr(node.value) for node in constants if isinstance(node.value, str | bytes)]


def engine_words_in(package):
    paths = (ROOT / "slime_router" / package).rglob("*.py")
    return {(path.name, word) for path in paths for text in strings_in(path) for word in ENGINE_WORDS if word in text}


@pytest.mark.parametrize("package", CORE)
def test_the_core_names_no_engines_route_or_field(package):
    assert engine_words_in(package) == set()


def test_the_words_are_found_where_they_belong():
    assert ("sglang.py", "/abort_request") in engine_words_in("engines")


def nodes_in(*packages):
    for package in packages:
        for path in sorted((ROOT / package).rglob("*.py")):
            yield from ((path.relative_to(ROOT), node) for node in ast.walk(ast.parse(path.read_text())))


def test_no_code_asks_whether_there_is_a_store():
    def operands(test):
        if isinstance(test, ast.BoolOp):
            return [one for value in test.values for one in operands(value)]
        if isinstance(test, ast.UnaryOp):
            return operands(test.operand)
        return [ast.unparse(test)]

    conditions = [(path, node.test) for path, node in nodes_in("slime_router") if isinstance(node, ast.If | ast.IfExp)]
    asking = re.compile(r"(.*\.)?_?store( is (not )?None)?")
    assert [(path, one) for path, test in conditions for one in operands(test) if asking.fullmatch(one)] == []


def test_no_route_holds_state():
    """They are given what they work with, and keep no container or value of their own."""
    routes = [
        node
        for _, node in nodes_in("slime_router/api")
        if isinstance(node, ast.ClassDef) and "Routes" in ast.unparse(node).partition(":")[0]
    ]
    held = []
    for method in (method for route in routes for method in route.body if hasattr(method, "name")):
        for node in ast.walk(method):
            if not isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
                continue
            line = ast.unparse(node)
            is_given = re.fullmatch(r"self\.\w+ = ([a-z_.]+|self\.shards\.operation\(.*|\w+(Router|Routes)\(.*)", line)
            if re.match(r"self\.\w+\b(?!\.)", line) and not (method.name == "__init__" and is_given):
                held.append(line)
    assert len(routes) > 8 and held == []


def fields_assigned(*packages):
    """Of anything that is called a rollout, and of the fields that only a rollout has."""
    only_a_rollouts = {"rewards", "last_reward", "last_error", "replaced", "suspended_at", "deadline", "setup"}
    for path, node in nodes_in(*packages):
        if not isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            continue
        node = node.value if isinstance(node, ast.Subscript) else node
        if isinstance(node, ast.Attribute) and node.attr in Rollout.__struct_fields__:
            owner = ast.unparse(node.value)
            if owner.endswith("rollout") or (owner != "self" and node.attr in only_a_rollouts):
                yield path


def test_only_rollouts_assigns_a_field_of_a_rollout():
    assert {str(path) for path in fields_assigned("slime_router", "radix")} == {
        "slime_router/rollouts/records.py",
        "slime_router/rollouts/cache.py",
        "slime_router/rollouts/loader.py",
        "slime_router/rollouts/rollouts.py",
    }
