"""Natural text, spelled once in every form, so that the load and the worker only ever slice it."""

import json
import random
import struct
from collections.abc import Iterable
from itertools import accumulate
from pydoc_data.topics import topics

from radix.turn import unpack_ids
from slime_router.models.model import load_model

SENTENCES = (
    "我们先运行测试，再根据错误信息修改这个函数。",
    "如果列表是空的，就直接返回默认值。",
    "この関数は引数を二つ受け取り、その合計を返します。",
    "먼저 파일을 읽고, 그 다음에 결과를 비교합니다.",
    "Сначала проверим входные данные, а затем вычислим ответ.",
    "Эта строка вызывает ошибку, потому что имя не определено.",
    "نقرأ الملف أولا ثم نحسب عدد الكلمات فيه.",
    "पहले सूची को क्रम में रखो, फिर उत्तर खोजो।",
    "Η συνάρτηση επιστρέφει το μεγαλύτερο από τα δύο.",
    "Die Größe der Liste ändert sich während der Schleife.",
)


class Column:
    def __init__(self, pieces: Iterable[str]) -> None:
        encoded = [piece.encode() for piece in pieces]
        self._bytes, self._offsets = b"".join(encoded), [0, *accumulate(map(len, encoded))]

    def of(self, start: int, length: int) -> bytes:
        return self._bytes[self._offsets[start] : self._offsets[start + length]]


class Corpus:
    """Python's own reference manual: prose with code in it. Entries of a list end in a comma."""

    def __init__(self, model: str, has_scripts: bool = False) -> None:
        """With `has_scripts`, a sentence in some other script follows every third line."""
        self.model, self.has_scripts = load_model(model), has_scripts
        encoder, chance = self.model.encoder, random.Random(0)
        lines = "\n".join(topics.values()).encode("ascii", "ignore").decode().split("\n")
        if has_scripts:
            lines[::3] = [f"{line} {chance.choice(SENTENCES)}" for line in lines[::3]]
        # A token that is only part of a character has no text of its own to be sliced.
        encoded = unpack_ids(encoder.encode("\n".join(lines)))
        texts = {token: json.dumps(encoder.vocabulary.decode([token]), ensure_ascii=False) for token in set(encoded)}
        ids = tuple(token for token in encoded if "\ufffd" not in texts[token])
        logprobs = struct.unpack(f"{len(ids)}f", struct.pack(f"{len(ids)}f", *(-chance.expovariate(1) for _ in ids)))
        self.size = len(ids)
        self.tokens, self.values = ids, logprobs
        self.text = Column(texts[token][1:-1] for token in ids)
        self.ids = Column(f"{token}," for token in ids)
        self.spaced_ids = Column(f"{token}, " for token in ids)  # As `json.dumps` writes them.
        self.logprobs = Column(f"[{logprob},{token},null]," for logprob, token in zip(logprobs, ids, strict=True))
        end = self.model.special_tokens["eos_token"]
        self.end_text, self.end_id = json.dumps(end)[1:-1].encode(), unpack_ids(encoder.encode(end))[-1]

    def place(self, chance: random.Random, length: int) -> int:
        return chance.randrange(self.size - length)
