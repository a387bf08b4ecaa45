"""The core names no engine's route or field. `lint-imports` checks the direction of imports."""

import ast

import pytest

from tests.harness import ROOT

CORE = ("rollout", "fleet", "ledger", "export")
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
    paths = (ROOT / "slime_router" / package).glob("*.py")
    return {(path.name, word) for path in paths for text in strings_in(path) for word in ENGINE_WORDS if word in text}


@pytest.mark.parametrize("package", CORE)
def test_the_core_names_no_engines_route_or_field(package):
    assert engine_words_in(package) == set()


def test_the_words_are_found_where_they_belong():
    assert ("sglang.py", "/abort_request") in engine_words_in("engines")
