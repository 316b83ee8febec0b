"""Files of prompts: every format, as people save them, and what is wrong with a bad one."""

import datetime
import gc
import hashlib
import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from tests.envs.dataset.data_files import FORMATS, TEXT_FORMATS, as_text, assistant, user, write
from tribes_jax.envs.dataset.formats import json_rows
from tribes_jax.envs.dataset.rows import read_prompts
from tribes_jax.errors import InputError

ROWS = [
    {"prompt": "What is 2, plus 3; or so?", "answer": 5, "weight": 0.5, "topic": "sums", "hard": True},
    {"prompt": '"Zoë" sells\n\n\t12 🍰', "answer": -12, "weight": 1e-7, "topic": None, "hard": False},
    {"prompt": " 十一\u2028の倍 ", "answer": 22, "weight": 2.0, "topic": "NA", "hard": None},
]
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture
def read(tmp_path):
    return lambda name, content: read_prompts(write(tmp_path, name, content), "--env.train", name)


def typed(rows):
    """`1 == 1.0 == True`, which their JSON is not."""
    return json.dumps(list(rows), sort_keys=True)


@pytest.mark.parametrize("form", FORMATS)
def test_each_format_gives_the_rows_and_their_places(read, form):
    rows = read(f"a.{form}", ROWS)
    assert typed(rows) == typed(ROWS) and rows.columns == tuple(ROWS[0])
    assert rows.sizes.tolist() == [len(row["prompt"].encode()) for row in ROWS]
    assert rows.message_counts.tolist() == [0, 0, 0] and rows.keys.dtype == np.uint64
    places = {"jsonl": "line 3", "json": "line 4", "csv": "line 6", "tsv": "line 6", "parquet": "row 3"}
    assert rows.where(2) == f"a.{form}, {places[form]}"


@pytest.mark.parametrize("form", FORMATS)
def test_a_prompt_may_be_a_chat(read, form):
    given = [{"prompt": [SYSTEM, user("é"), assistant(""), user("b")]}, {"prompt": [user("c")]}]
    rows = read(f"a.{form}", given)
    assert list(rows) == given
    assert rows.message_counts.tolist() == [4, 1] and rows.sizes.tolist() == [12, 1]


@pytest.mark.parametrize("form", FORMATS)
def test_random_text_comes_back_as_it_was(read, form, monkeypatch):
    monkeypatch.setattr(json_rows, "_PIECE", 7)  # so that pieces end inside every kind of token
    rng = random.Random(0)
    for _ in range(10):
        texts = [
            "".join(rng.choices(" ,;|\t\n\"'\\[]{}:é語🍰\x85\x1b0", k=rng.randrange(30))) for _ in range(40)
        ]
        given = [
            {"prompt": f"{a}q{b}", "note": f"{b}n", "x": rng.random()}
            for a, b in zip(*[iter(texts)] * 2, strict=True)
        ]
        assert list(read(f"a.{form}", given)) == given


@pytest.mark.parametrize("piece", range(1, 12))
def test_json_reads_alike_wherever_its_pieces_end(read, monkeypatch, piece):
    monkeypatch.setattr(json_rows, "_PIECE", piece)
    given = [{"prompt": "🍰" * size, "x": [-float("inf"), None, False, -1.5e-30, {}]} for size in range(1, 9)]
    text = json.dumps(given, indent=1)
    rows = read("a.json", text)
    assert list(rows) == given
    starts = [number for number, line in enumerate(text.split("\n"), 1) if line == " {"]
    assert [rows.where(at) for at in range(8)] == [f"a.json, line {number}" for number in starts]


def test_rows_are_a_sequence_of_fresh_dicts_with_every_column(read):
    rows = read("a.jsonl", [{"prompt": "a", "x": [1]}, {"y": 2, "prompt": "b"}])
    rows[0]["x"].append(2)
    assert rows[:] == [{"prompt": "a", "x": [1], "y": None}, {"prompt": "b", "x": None, "y": 2}]
    assert rows[-1] == rows[np.int64(1)] and rows.columns == ("prompt", "x", "y")
    with pytest.raises(IndexError):
        rows[2]


def test_threads_read_at_once_and_the_file_may_go(read, tmp_path):
    rows = read("a.jsonl", [{"prompt": "x" * at + "y"} for at in range(500)])
    (tmp_path / "a.jsonl").unlink()
    order = random.Random(0).choices(range(500), k=3000)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda at: rows[at]["prompt"].index("y"), order)) == order


def test_rows_that_are_dropped_close_their_file(read):
    descriptor = (rows := read("a.jsonl", ROWS))._descriptor
    assert os.fstat(descriptor).st_size
    del rows
    gc.collect()
    with pytest.raises(OSError):
        os.fstat(descriptor)


def test_keys_are_equal_for_equal_prompts_only(read):
    same = ["Café", " Café\n", "Cafe\u0301", [user("Café ")], [user("Café") | {"name": "Al"}]]
    others = ["café", "C afé", [SYSTEM, user("Café")], [user("Be brief."), user("Café")], "Be brief.Café"]
    others += [[user("a"), user("bc")], [user("ab"), user("c")], "auserbc"]
    keys = read("a.jsonl", [{"prompt": prompt} for prompt in same + others]).keys.tolist()
    assert len(set(keys[:5])) == 1 and len(set(keys)) == 1 + len(others)
    # Stored runs hold out the same rows only while this stays.
    digest = hashlib.blake2b(b"user\xffCaf\xc3\xa9", digest_size=8).digest()
    assert keys[0] == int.from_bytes(digest, "little")


@pytest.mark.parametrize("form", TEXT_FORMATS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_encodings_and_line_ends(read, form, encoding):
    for end in ("\r\n", "\r"):
        assert (
            list(read(f"A.{form.upper()}", as_text(ROWS, form).replace("\n", end).encode(encoding))) == ROWS
        )


@pytest.mark.parametrize("form", ["jsonl", "csv"])
def test_the_start_of_a_long_file_does_not_decide_against_utf8(read, form):
    for start in ("x" * 200_000, "語" * 70_000, "x" + "語" * 70_000, "\x00\x1b\x01" * 9):
        given = [{"prompt": start}, {"prompt": "é"}]
        assert list(read(f"a.{form}", given)) == given


@pytest.mark.parametrize(
    ("word", "encoding"), [("café", "cp1252"), ("привет", "cp1251"), ("十一", "shift_jis")]
)
@pytest.mark.parametrize("before", [0, 30_000])
def test_a_code_page_is_not_guessed(read, word, encoding, before):
    for form, line in (("csv", before + 2), ("jsonl", before + 1)):
        text = as_text([{"prompt": "abc"}] * before + [{"prompt": word}], form)
        with pytest.raises(InputError, match=f"line {line}: .*Save the file as UTF-8"):
            read(f"a.{form}", text.encode(encoding))


CSV, JSONL = as_text(ROWS, "csv"), as_text(ROWS, "jsonl")
SAVED_OTHERWISE = {
    "semicolons.csv": as_text(ROWS, "csv", ";"),
    "excel.csv": "sep=;\n" + as_text(ROWS, "csv", ";"),
    "tabs.csv": as_text(ROWS, "tsv"),
    "commas.tsv": CSV,
    "header.csv": CSV.replace("prompt,answer", " Prompt ,answer "),
    "blank-rows.csv": "\n,,,,\n" + CSV.replace("True\n", "True\n\n \n") + ",,,,\n\x1a",
    "last-separator.csv": as_text([row | {"": ""} for row in ROWS], "csv"),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(ROWS),
    "indented.jsonl": "".join(json.dumps(row, indent=2) for row in ROWS),
    "joined.jsonl": JSONL.replace("}\n", "}\n\n\ufeff") + "\x1a",
    "header.jsonl": JSONL.replace('"prompt"', '"PROMPT"'),
}


@pytest.mark.parametrize("name", SAVED_OTHERWISE)
def test_files_as_people_save_them(read, name):
    assert typed(read(name, SAVED_OTHERWISE[name])) == typed(ROWS)


def test_spaces_after_separators_count_only_if_the_header_has_none(read):
    assert read("a.csv", 'x, prompt, y\n1, "a, b", c\n')[0] == {"x": 1, "prompt": "a, b", "y": "c"}
    assert read("a.csv", "prompt,y\na, c\n")[0] == {"prompt": "a", "y": " c"}


def test_csv_types_are_those_of_datasets(tmp_path):
    columns = {
        "prompt": ["a", "b", "c"],
        "": ["0", "1", "2"],
        "whole": ["1", " -20 ", "9007199254740993"],
        "floats": ["1.50", "-.5", "2"],
        "exponents": ["1e5", "2.5E-3", "-inf"],
        "missing": ["1.5", "", "NA"],
        "flags": ["true", "FALSE", "True"],
        "some_flags": ["true", "", "False"],
        "mixed": ["1", "two", ""],
        "thousands": ["1,200", "5", "1_0"],
        "dates": ["2024-01-02", "2024-02-03", "2024-03-04"],
        "lists": ["[1, 2]", '{"a": 1}', "[]"],
        "empty": ["", "", ""],
    }
    path = write(tmp_path, "a.csv", [{name: cells[at] for name, cells in columns.items()} for at in range(3)])
    theirs = datasets.Dataset.from_csv(path, cache_dir=str(tmp_path / "cache"))
    assert typed(read_prompts(path, "--env.train")) == typed(theirs)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["007", "12"], None),
        (["+49", "12"], None),
        (["3.14159265358979323846", "1.5"], None),
        (["9007199254740993", "1.5"], None),
        (["1e999", "1"], None),
        (["1e-999", "1"], None),
        (["None", "NA", "nan"], None),
        (["null", "yes"], None),
        (["true", "1"], None),
        (["\u0663", "1"], None),
        (["3", ""], [3, None]),
        (["1" * 30, "2"], [int("1" * 30), 2]),
        (["0.10000000000000001", "0.30000000000000004"], [0.1, 0.1 + 0.2]),
        (["1"] * 600 + ["0.5"], [1.0] * 600 + [0.5]),
        (["1"] * 600 + ["x"], None),
    ],
)
def test_csv_types_lose_nothing(read, cells, values):
    rows = read("a.csv", [{"prompt": "12", "x": cell} for cell in cells])
    assert typed(rows) == typed({"prompt": "12", "x": value} for value in values or cells)


@pytest.mark.parametrize("odd", ["1,200", "1 200", "\u221212", "(12)", "007", "#DIV/0!", "about 5"])
def test_the_cell_that_makes_numbers_text_is_named(read, odd):
    rows = read("a.csv", [{"prompt": "a", "x": cell, "y": 1, "z": "b"} for cell in ("5", "", odd, "6")])
    assert [row["x"] for row in rows] == ["5", None, odd, "6"]
    (note,) = rows.notes
    assert note.startswith(f"a.csv, line 4: 'x' is {odd!r}, so the whole column is read as text")


def test_columns_of_one_plain_type_get_no_note(read):
    assert read("a.csv", ROWS).notes == []
    assert read("a.csv", "prompt,x,day\na,b,2024-01-02\na,1,2024-01-03\na,c,\n").notes == []


def test_a_point_is_decimal_between_commas_or_if_another_cell_shows_it(read):
    assert read("a.csv", "prompt,x\na,1.200\n")[0]["x"] == 1.2
    assert read("a.csv", "prompt;x\n" + "a;1.200\n" * 600 + "b;0.125\n")[0]["x"] == 1.2


def test_columns_that_differ_in_case_may_share_a_row(read):
    rows = read("a.jsonl", [{"prompt": "a", "n": 1}, {"prompt": "b", "n": 2, "N": 3}])
    assert rows[:] == [{"prompt": "a", "n": 1, "N": None}, {"prompt": "b", "n": 2, "N": 3}]


def test_parquet_maps_are_dicts(tmp_path):
    given = [{"prompt": [user("a")], "info": {"level": "2"}}, {"prompt": [user("b")], "info": None}]
    pairs = pyarrow.map_(pyarrow.string(), pyarrow.string())
    table = pyarrow.Table.from_pylist(given, pyarrow.schema({"prompt": pyarrow.list_(pairs), "info": pairs}))
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert list(read_prompts(str(tmp_path / "a.parquet"), "--env.train")) == given


def test_json_in_a_cell_is_text_unless_it_is_a_chat(read):
    given = [{"prompt": text} for text in ("[1, 2]", '[{"a": 1}]', '[{"a": 1}] has how many keys?', "{}")]
    assert list(read("a.csv", given)) == given


@pytest.mark.parametrize("form", ["json", "parquet"])
def test_what_datasets_wrote_gives_its_rows(tmp_path, form):
    given = [
        {"prompt": [user("a")], "info": {"tests": ["x"], "level": None}},
        {"prompt": [SYSTEM, user("b")], "info": {"tests": [], "level": 2}},
    ]
    if form == "parquet":
        given = [row | {"day": datetime.date(2024, 1, 2), "data": b"\xff"} for row in given]
    path = str(tmp_path / f"a.{form}")
    getattr(datasets.Dataset.from_list(given), f"to_{form}")(path)
    assert list(read_prompts(path, "--env.train")) == given


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "a", "answer": 1}, "no 'prompt' column. The columns are 'question', 'answer'"),
        ({"prompt": None}, "'prompt' is empty"),
        ({"prompt": " \n"}, "'prompt' is empty"),
        ({"prompt": 12}, "'prompt' is a number"),
        ({"prompt": user("a")}, "'prompt' is an object"),
        ({"prompt": []}, "has no messages"),
        ({"prompt": ["a"]}, "message 1 of 'prompt' is text"),
        ({"prompt": [{"from": "human", "value": "a"}]}, "has no role, only 'from', 'value'"),
        ({"prompt": [SYSTEM, {"role": "User", "content": "a"}]}, "message 2 .* Did you mean user"),
        ({"prompt": [{"role": "tool", "content": "a"}, user("b")]}, "has the role 'tool'"),
        (
            {"prompt": [user("a"), assistant("") | {"tool_calls": [{"name": "f"}]}, user("b")]},
            "message 2 of 'prompt' has tool_calls",
        ),
        ({"prompt": [user(None)]}, "has no content"),
        ({"prompt": [user([{"type": "image"}])]}, "content that is a list"),
        ({"prompt": [user("a"), assistant("b")]}, "ends with the role 'assistant'"),
        ({"prompt": [SYSTEM, user("")]}, "last message of 'prompt' is empty"),
        ({"prompt": "cut \ud83d"}, r"\\ud83d', half of a character"),
        ({"Prompt": "a", "PROMPT": "b"}, "each of 'Prompt', 'PROMPT' could be"),
        *(
            ({"prompt": "a", column: 1}, f"keyword '{column}'")
            for column in (
                "prompts",
                "completions",
                "completion_ids",
                "trainer_state",
                "log_extra",
                "log_metric",
            )
        ),
        (["a"], "a row must be a {...} object"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(read, row, cause):
    with pytest.raises(InputError, match=f"^a.jsonl, line 3: .*{cause}"):
        read("a.jsonl", f'{{"prompt": "a"}}\n\n{json.dumps(row)}\nnever read')


GOOD = '{"prompt": "a"}'
BAD_FILES = [
    ("a.jsonl", f'{GOOD}\n{{"prompt": "b"\n{GOOD}\n', "line 2: the row is not valid JSON"),
    ("a.jsonl", f'{GOOD}\n{{"prompt": "b', "line 2: .*Unterminated string"),
    ("a.jsonl", "{'prompt': 'a'}", "line 1: .*double quotes"),
    ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: the name 'prompt' is there twice"),
    ("a.jsonl", '{"prompt": "a", "x": ' + "[" * 100_000, "line 1: .*nesting too deep"),
    ("a.jsonl", '{"prompt": "a", "x": ' + "1" * 5000 + "}", "line 1: a number is too long"),
    ("a.jsonl", f"[{GOOD}]\n[{GOOD}]", "line 2: there is more after the array"),
    ("a.json", f"[{GOOD},\n{GOOD}", "line 2: .*cut short"),
    ("a.json", f"[{GOOD},", "here is the end"),
    ("a.json", f'{{"data": [{GOOD}]}}', "The columns are 'data'"),
    ("a.json", "[]", "has no rows"),
    ("a.jsonl", "", "has no rows"),
    ("a.csv", "", "has no rows"),
    ("a.csv", "prompt,x\n", "has no rows"),
    ("a.csv", "question;answer\na;1\n", "line 1: .*The columns are 'question', 'answer'"),
    ("a.csv", "prompt,x,x\na,1,2\n", "line 1: the name 'x' is there twice"),
    ("a.csv", 'prompt,x\n"a\nb",1\nc, d,2\n', "line 4: the row has 3 cells, and the header 2"),
    ("a.csv", "prompt,x\na\nb,1\n", "line 2: the row has 1 cell,"),
    ("a.csv", "prompt\na, b\n", "line 2: the row has 2 cells"),
    ("a.csv", 'prompt,x\na,1\n"b,2\nc,3\n', "line 3: a quote is out of place or left open"),
    ("a.tsv", 'prompt\tx\n"Hi" he said\t1\n', "line 2: a quote is out of place"),
    ("a.csv", "prompt,x\na,1\n,2\n", "line 3: 'prompt' is empty"),
    ("a.csv", "prompt,x\na,1\n\ufeffprompt,x\nb,2\n", "line 3: the header is repeated"),
    ("a.csv", "prompt;x\na;1\nb;2,5\n", "line 3: 'x' is '2,5', which may be .* decimal comma"),
    ("a.csv", "prompt;x\na;5\nb;1.200\n", "line 3: 'x' is '1.200', which may be .* in the thousands"),
    ("a.jsonl", [{"prompt": "a", "x": 1}, {"prompt": "b", "X": 2}], "line 2: the column 'X' is 'x' in"),
    ("a.csv", as_text([{"prompt": str([user("a")])}], "csv"), "line 2: the chat is not valid JSON"),
    ("a.parquet", [{"prompt": "a"}] * 600 + [{"prompt": None}], "row 601: 'prompt' is empty"),
    ("a.parquet", GOOD, "Cannot read a.parquet as Parquet"),
    ("a.parquet", "", "Cannot read a.parquet as Parquet"),
    ("a.jsonl.gz", b"\x1f\x8b", "--env.train a.jsonl.gz must end in .jsonl"),
    ("a.csv", b"PK\x03\x04\x14\x00\x06\x00\x08\x00\xff\xfe\x9c", "line 1"),
    ("a.rows", "{}{", "row 1: the row is damaged"),
]


@pytest.mark.parametrize(("name", "content", "cause"), BAD_FILES, ids=[cause for *_, cause in BAD_FILES])
def test_a_bad_file_is_named_with_its_cause(read, name, content, cause):
    with pytest.raises(InputError, match=cause) as caught:
        read(name, content)
    assert name in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize("form", FORMATS)
def test_a_damaged_file_never_gives_a_traceback(read, tmp_path, form):
    write(tmp_path, f"good.{form}", [row | {"prompt": [user(row["prompt"])]} for row in ROWS])
    good, rng, refused = (tmp_path / f"good.{form}").read_bytes(), random.Random(0), 0
    for _ in range(100):
        at = rng.randrange(len(good))
        try:
            read(f"a.{form}", good[:at] + rng.choice([b"", b'"', b"\xff", b"[", b"\0"]) + good[at + 1 :])
        except InputError:
            refused += 1
    assert refused > 10


def test_a_missing_file_names_its_flag(tmp_path):
    with pytest.raises(InputError, match=r"--env\.test .*none\.csv is not a file"):
        read_prompts(str(tmp_path / "none.csv"), "--env.test")


def test_reading_text_imports_no_large_library(tmp_path):
    code = (
        "import sys; from tribes_jax.envs.dataset import rows, split; rows.read_prompts(sys.argv[1], '--f');"
        "assert not {'jax', 'pyarrow', 'pandas', 'datasets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, write(tmp_path, "a.csv", ROWS)], check=True)
