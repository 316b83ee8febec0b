"""Files of chats for supervised training."""

import json

import datasets
import pytest

from tests.envs.dataset.data_files import FORMATS, assistant, user, write
from tribes_jax.envs.dataset.rows import read_chats, read_prompts, save_rows
from tribes_jax.errors import InputError

SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture
def read(tmp_path):
    return lambda name, content: read_chats(write(tmp_path, name, content), "--chats", name)


def example(messages, first_trained=0, raw=False, tools=None):
    return {"messages": messages, "first_trained": first_trained, "raw": raw, "tools": tools}


def calling(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return assistant("") | {"tool_calls": [call]}


def with_tool(name, arguments):
    properties = {key: {"type": "integer"} for key in arguments}
    schema = {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}
    result = {"role": "tool", "name": name, "content": "3"}
    return {"messages": [user("a"), calling(name, arguments), result, assistant("b")], "tools": [schema]}


@pytest.mark.parametrize("form", FORMATS)
def test_the_three_forms_of_a_row(read, form):
    chat = [SYSTEM, user("a"), assistant("b"), user("c"), assistant("d")]
    assert read(f"a.{form}", [{"Messages": chat, "source": 1}])[0] == example(chat)
    assert read(f"a.{form}", [{"prompt": chat[:4], "completion": chat[4:]}])[0] == example(chat, 4)
    rows = read(f"a.{form}", [{"prompt": "1 + 1 =", "completion": " 2"}])
    assert rows[0] == example([user("1 + 1 ="), assistant(" 2")], 1, raw=True)
    assert rows.columns == ("messages", "first_trained", "raw", "tools")


def test_a_prompt_beside_messages_counts_only_with_a_completion(read):
    row = {"prompt": "x", "messages": [user("a"), assistant("b")]}
    rows = read("a.jsonl", [row, row | {"completion": "y"}])
    assert rows[:] == [example(row["messages"]), example([user("x"), assistant("y")], 1, raw=True)]


def test_weights_that_agree_with_what_is_trained_are_accepted(read):
    chat = [user("a"), assistant("b") | {"weight": 0}, user("c"), assistant("d") | {"weight": 1}]
    assert read("a.jsonl", [{"prompt": chat[:3], "completion": chat[3:]}])[0] == example(chat, 3)


def test_keys_are_those_of_the_prompts(read, tmp_path):
    long = [SYSTEM, user("a"), assistant("b"), user("c")]
    chats = [
        {"prompt": "a ", "completion": "b"},
        {"messages": [user("a"), assistant("b"), user("c"), assistant("d")]},
        {"messages": [*long, assistant("d")]},
        {"prompt": long, "completion": [assistant("d")]},
        {"prompt": [SYSTEM], "completion": [user("a"), assistant("d")]},
    ]
    prompts = [{"prompt": prompt} for prompt in ("a", "a", long[:2], long, long[:2])]
    expected = read_prompts(write(tmp_path, "b.jsonl", prompts), "--env.test").keys
    assert read("a.jsonl", chats).keys.tolist() == expected.tolist() and len(set(expected)) == 3


@pytest.mark.parametrize("form", FORMATS)
def test_tools_and_calls_gain_no_keys_from_other_rows(read, form):
    given = [with_tool("add", {"a": 1, "b": 2}), with_tool("negate", {"x": -3})]
    assert read(f"a.{form}", given)[:] == [example(row["messages"], tools=row["tools"]) for row in given]


@pytest.mark.parametrize("as_json", [False, True])
def test_tools_from_datasets(tmp_path, as_json):
    given = [with_tool("add", {"a": 1, "b": 2}), with_tool("negate", {"x": None if as_json else 1})]
    features = datasets.Features({name: datasets.List(datasets.Json()) for name in given[0]})
    data = datasets.Dataset.from_list(given, features=features if as_json else None)
    data.to_parquet(tmp_path / "a.parquet")
    for path in (str(tmp_path / "a.parquet"), save_rows(data, "chats")):
        assert read_chats(path, "--chats")[:] == [
            example(row["messages"], tools=row["tools"]) for row in given
        ]


def test_openais_form_becomes_that_of_transformers(read):
    expected = with_tool("find", {"limit": None})
    messages = [user("a"), calling("find", '{"limit": null}') | {"content": None}, expected["messages"][2]]
    messages.append(assistant("b") | {"tool_calls": [], "refusal": None})
    rows = read("a.jsonl", [{"messages": messages, "tools": json.dumps(expected["tools"])}])
    assert rows[0] == example(expected["messages"], tools=expected["tools"])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "a"}, "needs 'messages', or 'prompt' and 'completion'. The columns are 'text'"),
        ({"prompt": "a", "answer": "b"}, "The columns are 'prompt', 'answer'"),
        ({"messages": None}, "'messages' is empty"),
        ({"messages": "a"}, "'messages' is text"),
        ({"messages": [user("a")]}, "'messages' has no assistant's message"),
        ({"messages": [user("a"), assistant("b") | {"weight": 0}]}, "has the weight 0"),
        ({"messages": [user("a"), assistant(" ")]}, "no assistant's message"),
        ({"messages": [user("a"), assistant("\ud83d")]}, "half of a character"),
        ({"messages": [user("a"), {"role": "gpt", "content": "b"}]}, "message 2 of 'messages' has the role"),
        ({"prompt": [user("a"), assistant("b")], "completion": [user("c")]}, "'completion' has no assistant"),
        ({"prompt": "a", "completion": [assistant("b")]}, "both as text, or both as chats"),
        ({"prompt": "a", "completion": None}, "'completion' is missing"),
        ({"prompt": "a", "completion": ""}, "'completion' is empty"),
        ({"prompt": "a", "completion": "b", "tools": "add"}, "'tools' is not a list of JSON schemas"),
        ({"messages": [user("a"), calling("f", "{")]}, "arguments that are not a JSON object"),
        ({"messages": [user("a"), calling(None, {})]}, "tool call with no name"),
        ({"messages": [calling("f", {}) | {"role": "user"}, assistant("b")]}, "wrong tool_calls"),
    ],
)
def test_a_bad_chat_is_named_with_its_cause(read, row, cause):
    with pytest.raises(InputError, match=f"^a.jsonl, line 2: .*{cause}"):
        read("a.jsonl", '{"prompt": "a", "completion": "b"}\n' + json.dumps(row))
