"""Rule 1: new text gets the ids that the worker would give it."""

import asyncio
import logging
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import sentencepiece
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.responses import JSONResponse

from radix.turn import unpack_ids
from slime_router.cli import launch
from slime_router.core.pacing import Pacer
from slime_router.models.model import load_model
from slime_router.models.tokenizer import Tokenizer
from tests.harness import models

SMOL_PIECES = st.sampled_from(["<|im_start|>", "<|im_end|>", "\n", "  ", "user", "1", "😀", "\x00", "\x04", "<|im_"])


@pytest.fixture(scope="module")
def reference():
    return tokenizers.Tokenizer.from_file(str(Path(models.smol()) / "tokenizer.json"))


def encode(folder, text):
    return list(unpack_ids(models.load(folder).encoder.encode_prompt(text)))


def test_digits_are_split_as_the_tokenizer_file_says():
    assert encode(models.smol(), "x =   1") == [104, 446, 333, 33]


@settings(deadline=None, max_examples=2000)
@given(st.lists(SMOL_PIECES | st.text(max_size=8) | st.text("01 \n\t'sa.½", max_size=8), max_size=12).map("".join))
def test_any_text_gets_the_ids_of_the_tokenizer_file(reference, text):
    assert encode(models.smol(), text) == reference.encode(text).ids


async def test_cached_parts_of_prompts_never_change_the_ids(reference):
    tokenizer = Tokenizer(models.load(models.smol()).encoder, 2**16, Pacer())
    system = f"<|im_start|>system\n{topics['assert']}<|im_end|>\n"
    for text in topics.values():
        prompt = f"{system}<|im_start|>user\n{text}<|im_end|>\n"
        assert list(unpack_ids((await tokenizer.prompt(prompt))[0])) == reference.encode(prompt).ids
    await tokenizer.prompt(system + "<|im_start|>a")
    assert (await tokenizer.prompt(system + "<|im_start|>b"))[1] > 100


def test_sentencepiece_gets_one_bos():
    theirs = sentencepiece.SentencePieceProcessor(str(Path(models.mistral()) / "tokenizer.model"))
    for text in ("Hello world", "1+1=2\nNext line, naïve 你好 🦩"):
        assert encode(models.mistral(), text) == [1, *theirs.encode(text)]
    assert encode(models.mistral(), "<s>Hello").count(1) == 1


@pytest.mark.parametrize("opening", ["", "<s>"])
@pytest.mark.parametrize("rest", ["ish", " Then", "\nNext", "</s>[INST] More"])
async def test_a_seam_gets_no_bos_and_no_dummy_space(rig, opening, rest):
    worker = await rig.worker(models.mistral())
    router = await rig.router(worker)
    sampled = worker.say(" blu", "e")
    reply = await router.generate(opening + "The sky is")
    first = worker.last["input_ids"]
    await router.generate(opening + "The sky is" + reply["text"] + rest)
    second = worker.last["input_ids"]
    assert second[: len(first) + len(sampled)] == first + sampled
    assert second.count(1) == 1
    assert worker.text(second[len(first) :]) == " blue" + rest


async def test_the_model_comes_from_the_first_worker(rig, worker):
    router = await rig.router(hf_checkpoint=None)
    assert "no worker is registered" in (answer := await router.send("Hi")).message
    assert answer.status == 503
    (await router.post(f"/add_worker?url=127.0.0.1:{launch.free_port()}")).ok
    assert "no worker has answered" in (await router.send("Hi")).message
    (await router.post(f"/add_worker?url={worker.url}")).ok
    await router.generate("x =   1")
    assert worker.last["input_ids"] == [104, 446, 333, 33]


async def test_a_worker_with_another_tokenizer_is_reported(rig, worker, caplog):
    worker.routes["/tokenize"] = JSONResponse({"tokens": [1, 2, 3]})
    with caplog.at_level(logging.ERROR):
        router = await rig.router(worker, await rig.worker())
    assert caplog.text.count("TOKENIZER MISMATCH") == 1
    assert [found["tokenizer_agrees"] for found in (await router.get("/workers")).ok["workers"]] == [False, True]


async def test_a_prompt_that_a_whole_group_sends_at_once_is_tokenized_once():
    tokenizer = Tokenizer(models.load(models.smol()).encoder, 2**20, Pacer())
    results = await asyncio.gather(
        *(tokenizer.prompt(f"{number // 8} " + "word " * 300) for number in [*range(0, 64, 8), *range(64, 128)])
    )
    assert sum(cached == 0 for _, cached in results) == 16


async def test_a_vision_model_gets_the_ids_of_its_image_processor(rig, tmp_path):
    """SmolVLM's does not keep digits apart, though its tokenizer.json says to."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(Path(models.smol()) / name, tmp_path)
    (tmp_path / "config.json").write_text('{"vision_config": {}}')
    worker = await rig.worker()
    worker.model = load_model(str(tmp_path), rebuilt=True)
    router = await rig.router(worker)
    await router.generate("x =   1")
    assert worker.last["input_ids"] == [104, 446, 256, 216, 33]
