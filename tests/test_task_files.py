import json
import pickle

import pyarrow
import pyarrow.parquet
import pytest

from rlrollout.config.environments import DatasetConfig
from rlrollout.envs.tasks import load_task_sets, prompt_key, read_tasks, split
from rlrollout.errors import InputError
from rlrollout.types import Task

ROWS = [{"prompt": 'Say "hé", twice;\nplease', "answer": "007"}, {"prompt": "Price?", "answer": "1.10"}]
CSV = 'prompt,answer\n"Say ""hé"", twice;\nplease",007\nPrice?,1.10\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_tasks("env.path", str(tmp_path / name), DatasetConfig(path="unused"))


def as_rows(tasks):
    return [{"prompt": task.prompt, "answer": str(task.columns["answer"])} for task in tasks]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", CSV),
        ("t.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("t.csv", CSV.replace(",a", ";a").replace(",0", ";0").replace(",1", ";1")),
        ("t.tsv", CSV.replace(",a", "\ta").replace(",0", "\t0").replace(",1", "\t1")),
        ("t.csv", CSV.replace("prompt,answer", " Prompt , ANSWER")),
        ("t.csv", "My tasks,\n\n" + CSV.replace("Price", ",\n\nPrice") + ",\n"),
        ("t.csv", CSV.replace("answer", "answer,").replace("007", "007,")),
        ("t.jsonl", JSONL),
        ("t.jsonl", "\ufeff" + JSONL.replace("}\n", "}\r\n\r\n").replace('"1.10"', "1.10")),
        ("t.json", json.dumps(ROWS, indent=2)),
    ],
    ids=range(10),
)
def test_files_as_people_save_them_give_the_same_tasks(tmp_path, name, content):
    assert as_rows(pickle.loads(pickle.dumps(read(tmp_path, name, content)))) == ROWS


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "t.parquet")
    assert as_rows(read_tasks("env.path", str(tmp_path / "t.parquet"), DatasetConfig(path="unused"))) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("t.jsonl", JSONL + '{"prompt": "x",}\n', "t.jsonl line 3: not valid JSON"),
        ("t.jsonl", JSONL + '\n{"promt": "x"}\n', "t.jsonl line 4: there is no 'prompt'. Is 'promt'"),
        ("t.jsonl", '{"prompt": " "}', "line 1: 'prompt' is empty"),
        ("t.jsonl", '"text"', "line 1: expected an object"),
        ("t.jsonl", '{"prompt": [{"role": "usr", "content": "x"}]}', "Did you mean 'user'"),
        ("t.jsonl", '{"prompt": [{"role": "user"}]}', "needs text under 'content'"),
        ("t.jsonl", "\n", "holds no tasks"),
        ("t.json", '{"prompt": "x"}', "expected a list"),
        ("t.csv", "promt,answer\nx,y\n", "Is 'promt' meant"),
        ("t.csv", CSV + "Hello, you,1\n", "t.csv line 5: 3 cells, but the header has 2"),
        ("t.csv", CSV + '"open,1\nnext,2\n', "t.csv line 5: a quote"),
        ("t.csv", "prompt,answer,Answer\na,b,c\n", "two columns are called 'answer'"),
        ("t.csv", CSV.encode("cp1252"), "not UTF-8"),
        ("t.parquet", "text", "not a readable Parquet file"),
        ("t.jsnl", JSONL, "Did you mean '.jsonl'"),
    ],
    ids=range(15),
)
def test_a_mistake_names_its_place(tmp_path, name, content, expected):
    with pytest.raises(InputError, match=expected):
        read(tmp_path, name, content)


def test_the_split_ignores_order_and_keeps_duplicates_together():
    tasks = [Task(str(index), f"Prompt {index % 50}" + " " * (index // 50)) for index in range(150)]
    forward, backward = split(tasks, 0.2), split(tasks[::-1], 0.2)
    held_out = set(map(prompt_key, forward.held_out))
    assert (len(forward.held_out), len(held_out)) == (30, 10)
    assert held_out == set(map(prompt_key, backward.held_out))
    assert held_out.isdisjoint(map(prompt_key, forward.train))


def test_columns_are_mapped_and_a_conversations_last_reply_is_its_answer(tmp_path):
    (table := tmp_path / "a.csv").write_text("Orders\n\nQuestion;Solution\nWho?;007\n")
    (task,) = read_tasks(
        "env.path", table, DatasetConfig(path="a", columns={"prompt": "question", "answer": "solution"})
    )
    assert (task.prompt, task.columns) == ("Who?", {"answer": "007"})
    with pytest.raises(InputError, match=r"env\.columns\.prompt=Question"):
        read_tasks("env.path", table, DatasetConfig(path="a"))
    with pytest.raises(InputError, match=r"no column 'soluton'\. Did you mean 'Solution'"):
        read_tasks("env.path", table, DatasetConfig(path="a", columns={"prompt": "question", "answer": "soluton"}))
    (chats := tmp_path / "b.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "1.10"}]}'
    )
    (task,) = read_tasks("env.path", chats, DatasetConfig(path="a", columns={"prompt": "messages"}))
    assert (task.prompt, task.columns) == ([{"role": "user", "content": "Who?"}], {"answer": "1.10"})


def test_a_task_in_both_files_is_not_held_out(tmp_path):
    (tmp_path / "a.csv").write_text("prompt\none\ntwo\n")
    (tmp_path / "b.csv").write_text("prompt\nTWO \nthree\n")
    tasks = load_task_sets(DatasetConfig(path=str(tmp_path / "a.csv"), eval_path=str(tmp_path / "b.csv")), 9)
    assert [task.prompt for task in tasks.held_out] == ["three"] and len(tasks.train) == 2
