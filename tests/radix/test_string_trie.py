from pathlib import Path

import pytest
import tokenizers

from radix import StringRadixTrie
from tests.harness import models


@pytest.fixture(scope="module")
def tokenizer():
    return tokenizers.Tokenizer.from_file(str(Path(models.smol()) / "tokenizer.json"))


def sample(tokenizer, prompt, *pieces):
    context = tokenizer.encode(prompt).ids
    reply = [token for piece in pieces for token in tokenizer.encode(piece).ids]
    logp = [0.0] * len(context) + [-0.5] * len(reply)
    return prompt + "".join(pieces), context + reply, logp, [0] * len(context) + [1] * len(reply)


def test_a_continued_text_keeps_its_sampled_ids(tokenizer):
    trie = StringRadixTrie(tokenizer=tokenizer)
    text, ids, logp, mask = sample(tokenizer, "Draw some", " di", "agrams")
    assert ids != tokenizer.encode(text).ids
    assert trie.insert(text, ids, logp, mask, weight_version=3)
    rest = tokenizer.encode(" for me").ids
    assert trie.retrieve_from_text(text + " for me") == (ids + rest, logp + [0.0] * len(rest), mask + [0] * len(rest))
    assert trie.retrieve_from_text(text, return_logprob=False) == (ids, [0.0] * len(ids), mask)


def test_a_prompt_does_not_change_how_a_longer_one_is_split(tokenizer):
    trie = StringRadixTrie(tokenizer=tokenizer)
    trie.insert("Draw some di", tokenizer.encode("Draw some di").ids)
    ids, _, mask = trie.retrieve_from_text("Draw some diagrams")
    assert ids == tokenizer.encode("Draw some diagrams").ids
    assert not any(mask)


def test_a_growing_rollout_stores_only_what_it_adds(tokenizer):
    trie, whole = StringRadixTrie(tokenizer=tokenizer), ("", [], [], [])
    for turn in range(1500):
        whole = tuple(a + b for a, b in zip(whole, sample(tokenizer, "\nQ", f" a{turn % 7}"), strict=True))
        if turn < 50 or turn == 1499:
            trie.insert(*whole)
    assert trie._forest.tokens == len(whole[1])
    assert trie.retrieve_from_text(whole[0]) == whole[1:]


def test_without_a_tokenizer_only_whole_texts_come_back():
    trie = StringRadixTrie()
    trie.insert("hello world", [5, 6, 7], [0.0, -1.0, -2.0], [0, 1, 1])
    trie.insert("only context", [8, 9])
    assert trie.retrieve_from_text("hello world") == ([5, 6, 7], [0.0, -1.0, -2.0], [0, 1, 1])
    assert trie.retrieve_from_text("only context") == ([8, 9], [0.0, 0.0], [0, 0])
    with pytest.raises(ValueError, match="no tokenizer"):
        trie.retrieve_from_text("hello world again")


def test_the_size_is_bounded(tokenizer):
    trie = StringRadixTrie(max_cache_size=100, tokenizer=tokenizer)
    samples = [sample(tokenizer, f"Question {number}:", " an answer") for number in range(100)]
    for one in samples:
        trie.insert(*one)
    assert trie._forest.tokens <= 100
    assert not any(trie.retrieve_from_text(samples[0][0])[2])
    assert trie.retrieve_from_text(samples[-1][0]) == samples[-1][1:]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("", [1]), "empty"),
        (("a", [1, 2], [-1.0]), "logp has 1 entries"),
        (("a", [-1]), "integers"),
        (("a", [1], None, [1]), "needs a logp"),
    ],
)
def test_bad_inserts_name_the_cause(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        StringRadixTrie().insert(*arguments)
