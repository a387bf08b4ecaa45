import json

import pyarrow
import pyarrow.parquet
import pytest

from slime_router import RouterError
from slime_router.runner.tasks import Fields, read_tasks

TASKS = [{"prompt": 'Café, "1;2"\nplease', "answer": "007"}, {"prompt": "Two", "answer": "2"}]
LINES = "".join(json.dumps(task, ensure_ascii=False) + "\n" for task in TASKS)
QUOTED = '"Café, ""1;2""\nplease"'


def read(tmp_path, name, content, **fields):
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [json.loads(task) for task in read_tasks(path, Fields(**fields))]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.jsonl", LINES),
        ("T.JSONL", "\ufeff" + LINES.replace("\n", "\r\n\r\n").rstrip()),
        ("t.json", LINES),
        ("t.json", "\ufeff " + json.dumps(TASKS, indent=2)),
        ("t.csv", f"prompt,answer\n{QUOTED},007\nTwo,2"),
        ("t.csv", f"\ufeffprompt;answer\r\n{QUOTED};007\r\nTwo;2\r\n;\r\n"),
        ("t.csv", f"prompt, answer\n{QUOTED}, 007\n\nTwo, 2,\n"),
        ("t.csv", f"sep=|\r\nprompt|answer||\r\n{QUOTED}|007||\r\nTwo|2||"),
        ("t.tsv", f"prompt\tanswer\n{QUOTED}\t007\nTwo\t2\n"),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content) == TASKS


@pytest.mark.parametrize(
    ("content", "task"),
    [
        ("prompt\nOne, two\n", {"prompt": "One, two"}),
        ("prompt\tweight, in kg\nQ\t1,5\n", {"prompt": "Q", "weight, in kg": "1,5"}),
    ],
)
def test_only_tabs_divide_a_tsv_file(tmp_path, content, task):
    assert read(tmp_path, "t.TSV", content) == [task]


def test_parquet_with_messages_and_json_with_long_numbers(tmp_path):
    tasks = [{"prompt": [{"role": "user", "content": "Hi"}], "reward_model": {"ground_truth": "4"}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(tasks), tmp_path / "t.parquet")
    assert [json.loads(task) for task in read_tasks(tmp_path / "t.parquet", Fields())] == tasks
    tasks = [{"prompt": "Q", "answer": 3**50, "weight": 0.1}]
    assert read(tmp_path, "t.json", json.dumps(tasks)) == read(tmp_path, "t.jsonl", json.dumps(tasks[0])) == tasks


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.jsonl", LINES + '\n{"question": "Q"}', "line 4 of .* has no 'prompt'; its fields are 'question'"),
        ("t.jsonl", LINES + '{"prompt": "Q", "answer": null}', "'answer' in line 3 of .* is empty"),
        ("t.jsonl", LINES + '{"prompt": ', "line 3 is not JSON"),
        ("t.jsonl", '"Q"', "line 1 of .* is a str"),
        ("t.jsonl", '{"prompt": ["Q"], "answer": 1}', "text, or a list of messages"),
        ("t.jsonl", LINES.encode("utf-16"), "not UTF-8"),
        ("t.json", json.dumps([*TASKS, {}]), "task 3 of"),
        ("t.json", json.dumps(TASKS)[:-5], "cannot read"),
        ("t.json", json.dumps({"data": TASKS}), "list in its 'data'"),
        ("t.jsonl", json.dumps(TASKS, indent=2), "line 1 begins a list.*name it .json"),
        ("t.jsonl", '{"prompt": "Q", "answer": Infinity}', "line 1 of .*'answer' is inf"),
        ("t.json", '{"prompt": "Q", "answer": {"list": [1e999]}}', "'answer.list' is inf"),
        ("t.jsonl", '{"prompt": "Q", "answer": 1, "answer": 2}', "line 1, the name 'answer' is given 2 times"),
        ("t.jsonl", '{"prompt": "Q", "answer": 3.14159265358979323846}', "would be rounded"),
        ("t.jsonl", '{"prompt": [{"from": "human", "value": "Q"}], "answer": 1}', "ShareGPT"),
        ("t.csv", "prompt,answer,answer\nQ,1,2", "'answer' is given 2 times"),
        ("t.csv", "PROMPT,ANSWER\nQ,1", "its fields are 'PROMPT', 'ANSWER'; name one with --prompt-field"),
        ("t.csv", "My tasks,\n,\nprompt,answer\nQ,1", "header is in row 3"),
        ("t.csv", "My tasks\nprompt;answer\nQ;1", "header is in row 2"),
        ("t.csv", """prompt,answer\n"[{'role': 'user', 'content': 'Q'}]",1""", "row 2 are not JSON"),
        ("t.csv", "prompt,answer\nQ,1\n ,2", "'prompt' in row 3 of .* is empty"),
        ("t.csv", "prompt,answer\nOne, two,3", "row 2 has 3 cells"),
        ("t.csv", 'prompt,answer\n"Q,1\nR,2', "cannot read"),
        ("t.csv", "prompt,answer\nCafé,1".encode("cp1252"), "not UTF-8"),
        ("t.parquet", "prompt", "cannot read"),
        ("t.xlsx", "", "must end in .jsonl"),
    ],
)
def test_what_cannot_be_used_is_named(tmp_path, name, content, message):
    with pytest.raises(RouterError, match=message):
        read(tmp_path, name, content, required=("answer",))


def test_a_cell_keeps_its_spaces_and_may_hold_messages(tmp_path):
    content = 'prompt,answer\n    return x, 1\n"[{""role"": ""user"", ""content"": ""Hi""}]",2'
    assert read(tmp_path, "t.csv", content) == [
        {"prompt": "    return x", "answer": " 1"},
        {"prompt": [{"role": "user", "content": "Hi"}], "answer": "2"},
    ]


def test_fields_inside_others_as_nemo_gym_and_verl_have_them(tmp_path):
    task = {
        "responses_create_params": {"input": [{"role": "user", "content": "Q"}]},
        "reward_model": {"ground_truth": 0},
    }
    fields = {"prompt": "responses_create_params.input", "required": ("reward_model.ground_truth",)}
    assert read(tmp_path, "t.jsonl", json.dumps(task), **fields) == [task]
