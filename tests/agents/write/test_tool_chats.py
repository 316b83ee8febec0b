"""Chats in the real templates of several families, with and without tools, against transformers."""

import json
import random
import time
from functools import cache
from types import SimpleNamespace

import pytest
import transformers

from tests.agents.write.families import (
    TOOLS,
    as_messages,
    calling,
    family,
    oracle,
    result,
    said,
    source_of,
    written,
)
from tests.models.tokenizer_folders import SIZE, WAYS, listed, token, way
from tribes_jax.agents.settings import AgentSettings, LoraSettings
from tribes_jax.agents.write.agent import WriteAgent
from tribes_jax.agents.write.chat import read_chat
from tribes_jax.agents.write.template import PLAIN_TOOL_TEMPLATE, template_source
from tribes_jax.envs.text_protocol import RAW, Message, ToolCall, ToolResult
from tribes_jax.errors import InputError
from tribes_jax.methods.checks import run_check
from tribes_jax.methods.tokenizer_checks import check_chat_tokens
from tribes_models.base import find_base
from tribes_models.hub import EMBEDDED_FOLDER

ONE_CALL = ["llama3_1", "llama3_2"]
MOVING = ["mistral_7b_v0_3", "mistral_nemo"]  # the system prompt and the tools go to the user's last message
THINKING = ["qwen3", "qwen3_5_think"]
WITH_TOOLS = ["qwen2_5", *THINKING, "qwen3_coder", *ONE_CALL, *MOVING, "mistral_medium_3_5"]
WITHOUT = ["gemma3", "llama3", "mistral", "mistral_v2", "qwen2", "smollm2"]
SYSTEM, USER, AGAIN = said("system", "Be brief."), said("user", " What is 2 + 3?\n"), said("user", "Why?")
ANSWER, ADD = said("assistant", 'It is "five".'), ("add", {"a": 2, "b": 3.5})
PARTS = ["Be brief.", "five", " ", "\n", "\n\n", '"', "\\", "é", "🙂", "{{ 7 }}", "}", "\t", '\ue0000"\ue001']


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    return cache(lambda name: family(tmp_path_factory.mktemp(name), name))


def text(generator, parts=PARTS):
    return "".join(generator.choices(parts, k=generator.randrange(5)))


def thought(name):
    return "<think>\nAdd them.\n</think>\n\n" if name in THINKING else ""


def opening(chat, messages):
    return [*chat.shared_prefix.ids, *chat.first_turn(as_messages(messages)).ids]


@pytest.mark.parametrize(
    ("name", "tools"), [(name, ()) for name in WITH_TOOLS + WITHOUT] + [(name, TOOLS) for name in WITH_TOOLS]
)
def test_any_first_prompt_has_transformers_ids_whatever_is_shared(load, name, tools):
    (base, theirs), generator = load(name), random.Random(0)
    for case in range(12):
        messages = [said("system", text(generator))] * (case % 3 > 0)
        for n in range(generator.randrange(3)):
            reply = generator.choice(["", thought(name)]) + text(generator) + "."
            messages += [said("user", f"{text(generator)}{n}"), said("assistant", reply)]
        messages.append(said("user", text(generator)))
        shared, thinking = generator.randrange(len(messages)), bool(case % 2)
        shared -= bool(shared) and messages[shared - 1]["role"] == "user"
        chat = read_chat(base, as_messages(messages[:shared]), thinking, tools)
        assert opening(chat, messages[shared:]) == oracle(theirs, messages, tools, thinking), messages


@pytest.mark.parametrize("name", ["gemma3", "mistral", "qwen2_5", "qwen3_5_think", *ONE_CALL])
def test_nearly_all_of_a_system_prompt_and_of_the_tools_is_shared(load, name):
    (base, theirs), tools = load(name), TOOLS * (name in WITH_TOOLS)
    chat = read_chat(base, [Message("system", "Be brief. " * 30)], False, tools)
    shared = theirs.decode(chat.shared_prefix.ids)
    assert shared.count("Be brief.") >= 29 and ("Write a note." in shared) == bool(tools)


@pytest.mark.parametrize("shared", [[], [SYSTEM]])
@pytest.mark.parametrize("name", sorted(set(WITH_TOOLS + WITHOUT) - set(THINKING)))
def test_later_turns_have_transformers_ids(load, name, shared):
    base, theirs = load(name)
    chat, messages = read_chat(base, as_messages(shared), False), [*shared, USER]
    ids = opening(chat, [USER])
    for _ in range(2):
        reply = chat.reply_ids(ANSWER["content"])
        assert chat.text(reply).strip() == ANSWER["content"]
        ids += [*reply, *chat.next_turn(as_messages([AGAIN]), reply[-1]).ids]
        messages += [ANSWER, AGAIN]
    if shared and name in MOVING:  # the system prompt stays where it was
        messages[:2] = [said("user", f"{SYSTEM['content']}\n\n{USER['content']}")]
    assert ids == oracle(theirs, messages)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_rounds_of_calls_and_results_have_transformers_ids(load, name):
    (base, theirs), generator = load(name), random.Random(1)
    shared = [SYSTEM] * (name not in MOVING)
    chat = read_chat(base, as_messages(shared), True, TOOLS)
    messages, ids = [*shared, USER], opening(chat, [USER])
    for _ in range(8):
        calls = [ADD, ("note", {"text": "five"})][: 1 if name in ONE_CALL else generator.randint(1, 2)]
        messages.append(calling(*calls, content=thought(name)))
        reply = written(chat, theirs, messages, thinking=True)
        results = [result(text(generator), tool, n) for n, (tool, _) in enumerate(calls)]
        piece = chat.next_turn(as_messages(results), reply[-1], chat.text(reply))
        ids, messages = [*ids, *reply, *piece.ids], messages + results
        assert ids == oracle(theirs, messages, TOOLS, thinking=True), results
        for own, span in zip(results, piece.spans, strict=True):
            content = (
                json.dumps(own["content"], ensure_ascii=False)[1:-1] if name in ONE_CALL else own["content"]
            )
            assert content.strip() in theirs.decode(piece.ids[slice(*span)])


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_prompt_may_hold_an_example_of_a_call_in_hermes_format(load, name):
    base, theirs = load(name)
    call = json.dumps({"name": ADD[0], "arguments": ADD[1], "id": "abcdef000"})
    given = [USER, said("assistant", f"<tool_call>{call}</tool_call>"), result("5.5"), ANSWER, AGAIN]
    expected = oracle(theirs, [USER, calling(ADD), *given[2:]], TOOLS)
    assert opening(read_chat(base, [], False, TOOLS), given) == expected


def test_mistrals_tools_and_system_prompt_are_not_repeated_in_later_turns(load):
    base, theirs = load("mistral_nemo")
    chat = read_chat(base, as_messages([SYSTEM]), False, TOOLS)
    assert theirs.decode(chat.next_turn(as_messages([AGAIN]), chat.end).ids) == "[INST]Why?[/INST]"


def test_llama_gets_several_results_and_may_end_a_call_with_its_other_token(load, tmp_path):
    base, theirs = family(tmp_path, "llama3_1")
    eom = theirs.convert_tokens_to_ids("<|eom_id|>")
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [eom]}))
    chat, results = read_chat(base, [], False, TOOLS), [result("1"), result("2")]
    piece = chat.next_turn(as_messages(results), eom)
    expected = oracle(theirs, [USER, calling(ADD), *results], TOOLS)
    assert expected[-len(piece.ids) - 1 :] == [chat.end, *piece.ids]
    assert chat.next_turn(as_messages(results), 7).ids == (chat.end, *piece.ids)


def test_a_token_that_ends_only_calls_stops_a_reply(tmp_path):
    source = "{%- set builtin_tools = [] %}" + source_of("llama3_1")
    base, theirs = family(tmp_path, "llama3_1", source)
    chat, messages = read_chat(base, [], False, TOOLS), [USER, calling(ADD)]
    reply = written(chat, theirs, messages)
    assert theirs.decode(reply[-1:]) == "<|eom_id|>" and chat.end == theirs.eos_token_id
    ids = [*opening(chat, [USER]), *reply, *chat.next_turn(as_messages([result("5")]), reply[-1]).ids]
    assert ids == oracle(theirs, [*messages, result("5")], TOOLS)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_no_result_and_no_schema_becomes_a_control_token(load, name):
    (base, _), generator = load(name), random.Random(2)
    plain = read_chat(base, [], False, TOOLS)
    controls, spelled = set(plain.controls.values()), " ".join(plain.controls)

    def only_controls(piece):
        return [n for n in piece.ids if n in controls]

    harmless = only_controls(plain.next_turn([Message("tool", ToolResult("5", "add"))], plain.end))
    for _ in range(40):
        content, tool, reply = (text(generator, [*plain.controls, *PARTS, "<think"]) for _ in range(3))
        piece = plain.next_turn([Message("tool", ToolResult(content, tool))], plain.end, reply)
        assert only_controls(piece) == harmless
    tools = json.loads(json.dumps(TOOLS).replace("Add two numbers.", spelled))
    first = read_chat(base, [], False, tools).first_turn(as_messages([USER]))
    assert only_controls(first) == only_controls(plain.first_turn(as_messages([USER])))
    assert spelled in base.tokenizer().decode(first.ids)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("gemma3", "ignores tools"),
        ("smollm2", "ignores tools"),
        ("glm4moe", "none of the formats"),
        ("gptoss", "none of the formats"),
        ("lfm2_2_5", "none of the formats"),
    ],
)
def test_a_template_that_cannot_serve_tools_is_refused_until_another_is_given(tmp_path, name, reason):
    base, _ = family(tmp_path, name)
    with pytest.raises(InputError, match=f"{reason}.*additional_chat_templates/tool_use.jinja"):
        read_chat(base, [], False, TOOLS)
    if name == "smollm2":
        without = opening(read_chat(base, [], False), [USER])
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(source_of("qwen2_5"))
        theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
        assert opening(read_chat(base, [], False, TOOLS), [USER]) == oracle(theirs, [USER], TOOLS)
        assert opening(read_chat(base, [], False), [USER]) == without


@pytest.mark.parametrize("tool", [print, {"function": {}}, "add"])
def test_a_tool_that_is_no_schema_is_refused(load, tool):
    with pytest.raises(InputError, match="Tool 2 must be a JSON schema"):
        read_chat(load("qwen3")[0], [], False, [TOOLS[0], tool])


@pytest.mark.parametrize("shared", [[], [SYSTEM]])
def test_the_embedded_base_takes_tools(shared):
    chat = read_chat(find_base("tiny", random_weights=True), as_messages(shared), False, TOOLS)
    reply = '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3.5}}\n</tool_call>'
    assert chat.read_calls(chat.text(chat.reply_ids(reply))) == ("", (ToolCall(*ADD),))
    ids = [*opening(chat, [USER]), *chat.reply_ids(reply)]
    ids += chat.next_turn(as_messages([result("5.5")]), chat.end).ids
    theirs = transformers.AutoTokenizer.from_pretrained(EMBEDDED_FOLDER)
    messages = [*shared, USER, calling(ADD), result("5.5")]
    assert ids == oracle(theirs, messages, TOOLS, chat_template=PLAIN_TOOL_TEMPLATE)


def test_an_export_of_a_dated_template_gives_the_ids_of_training_on_any_day(load):
    base, theirs = load("llama3_2")
    served = theirs.apply_chat_template(
        [USER], chat_template=template_source(base.folder), add_generation_prompt=True, return_dict=False
    )
    assert opening(read_chat(base, [], False), [USER]) == served
    assert "Today Date: 01 Jan 2025" in theirs.decode(served)


@pytest.mark.parametrize(
    ("words", "found"), [("Add.", "has transformers'"), ("<|eot_id|>", "description spells <|eot_id|>")]
)
def test_the_doctor_checks_the_prompt_with_its_tools(load, words, found):
    base, tools = load("llama3_2")[0], json.loads(json.dumps(TOOLS).replace("Add two numbers.", words))
    chat = read_chat(base, as_messages([SYSTEM]), False, tools)
    agent = WriteAgent(chat, AgentSettings(kind="write"), LoraSettings())
    world = SimpleNamespace(name="any", version=1)
    assert found in run_check("", lambda: check_chat_tokens(base, world, agent)).detail


def test_html_tags_in_a_vocabulary_are_text(tmp_path):
    tags = listed(token("<b>", False), token("<think>", False), first=SIZE + 3)
    folder = way("llama", "bytes", None, tags | {"eos_token": "<|im_end|>"})(tmp_path)
    chat = read_chat(find_base(str(folder), random_weights=True), [], False)
    ids = chat.first_turn([Message("user", "<b><think>")]).ids
    assert SIZE + 3 in ids and SIZE + 4 not in ids


def value(generator, parts, depth=0):
    kinds = [text(generator, parts), generator.randrange(-9, 99), 0.5, True, None]
    if depth < 2:
        kinds += [[value(generator, parts, depth + 1)], {text(generator, parts): value(generator, parts, 2)}]
    return generator.choice(kinds)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_call_that_the_template_writes_is_read_back(load, name):
    (base, theirs), generator = load(name), random.Random(3)
    chat = read_chat(base, [], True, TOOLS)
    parts = [
        *PARTS,
        "12",
        "null",
        "True",
        "<tool_call>",
        "</tool_call>",
        "</think>",
        "<think>",
        "[TOOL_CALLS]",
    ]
    for _ in range(30):
        note = {
            "text": text(generator, parts),
            "tags": generator.choice([None, [], [text(generator, parts)]]),
            "loud": generator.random() < 0.5,
            "extra": {"any": value(generator, parts)},
        }
        calls = [("note", note), ("add", {"a": generator.randrange(-9, 9), "b": 1e-7}), ("add", {})]
        calls = generator.sample(calls, 1 if name in ONE_CALL else generator.randint(1, 3))
        beside = thought(name) + generator.choice(["", "Let me see."] if name.startswith("qwen") else [""])
        before, whole = (
            oracle(theirs, messages, TOOLS, True, prompt=len(messages) == 1, tokenize=False)
            for messages in ([USER], [USER, calling(*calls, content=beside)])
        )
        reply = chat.text([]) + whole.removeprefix(before).rpartition(theirs.eos_token)[0]
        found = chat.read_calls(reply)
        assert found[0] == beside.strip()
        assert json.dumps(found[1]) == json.dumps([ToolCall(*call) for call in calls])  # True is not 1


HERMES = '<tool_call>{"name": "add", "arguments": {"a": 2}}</tool_call>'
XML = "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n</function>\n</tool_call>"
BARE = '{"name": "add", "parameters": {"a": 2}}'
CALL = ToolCall("add", {"a": 2})


@pytest.mark.parametrize(
    ("name", "reply", "beside", "count"),
    [
        ("qwen3", f"<think>{HERMES}</think> No. ", None, 0),
        ("qwen3", f"<think>{HERMES}", None, 0),
        ("qwen3", f"{HERMES}</think>", None, 0),
        ("qwen3", f"<think>{HERMES}</think>{HERMES} and {HERMES}", f"<think>{HERMES}</think> and", 2),
        ("qwen3", HERMES.replace('{"a": 2}', '"{\\"a\\": 2}"'), "", 1),
        ("qwen3_5_think", f"<think>{XML}</think>{XML}", f"<think>{XML}</think>", 1),
        ("llama3_1", f"<|python_tag|>{BARE}; {BARE}", "", 2),
        ("llama3_1", '{"name": "Ann", "age": 3}', None, 0),
    ],
)
def test_what_counts_as_a_call(load, name, reply, beside, count):
    expected = reply if beside is None else beside, (CALL,) * count
    assert read_chat(load(name)[0], [], False, TOOLS).read_calls(reply) == expected
    assert read_chat(load(name)[0], [], False).read_calls(reply) == (reply, ())


@pytest.mark.parametrize(
    ("name", "reply", "reason"),
    [
        ("qwen3", HERMES.replace("}}", "}"), "not valid JSON"),
        ("qwen3", HERMES.replace("2", "NaN"), "not valid JSON"),
        ("qwen3", HERMES.replace("2", "1e999"), "not valid JSON"),
        ("qwen3", HERMES.removesuffix("</tool_call>"), "</tool_call> is missing"),
        ("qwen3", HERMES.replace("arguments", "args"), 'unknown key "args"'),
        ("qwen3", HERMES.replace('{"a": 2}', "[2]"), "must be a JSON object"),
        ("qwen3", "<tool_call>7</tool_call>", 'with a "name"'),
        ("qwen3_5_think", HERMES, "<function=...> is missing"),
        ("qwen3_5_think", XML.replace("2", "two"), "a must be of the type integer"),
        ("qwen3_5_think", XML.replace("2\n", "2\n<parameter=b>\n3\n"), "</parameter>"),
        ("llama3_1", BARE[:-1], "not valid JSON"),
        ("llama3_1", "<|python_tag|>add(2)", "not valid JSON"),
        ("mistral_nemo", "[TOOL_CALLS][]", "list of calls"),
        ("mistral_medium_3_5", '[TOOL_CALLS]add{"a": 2}', "[ARGS] is missing"),
    ],
)
def test_a_malformed_call_says_why(load, name, reply, reason):
    (call,) = read_chat(load(name)[0], [], False, TOOLS).read_calls(reply)[1]
    assert reason in call.error


def test_a_call_after_a_malformed_one_is_read(load):
    calls = read_chat(load("qwen3")[0], [], False, TOOLS).read_calls("<tool_call>{</tool_call>" + HERMES)[1]
    assert calls[0].error and calls[1:] == (CALL,)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "llama3_1", "mistral_nemo", "mistral_medium_3_5"])
def test_any_reply_is_read_in_linear_time(load, name):
    chat, generator = read_chat(load(name)[0], [], False, TOOLS), random.Random(4)
    parts = [HERMES, XML, BARE, XML[:40], BARE[:10], "[TOOL_CALLS]", "<tool_call>", "</tool_call>", "[ARGS]"]
    parts += [
        "<think>",
        "</think>",
        "</parameter>",
        "[",
        "{",
        " ",
        '"',
        "9",
        "\ud800",
        XML[:40] + "</tool_call>",
    ]
    for _ in range(300):
        beside, calls = chat.read_calls(text(generator, parts) + text(generator, parts))
        assert isinstance(beside, str) and all(call.error or call.name == "add" for call in calls)
    began = time.process_time()
    for part in parts:
        for start in ("", "<tool_call>", "[TOOL_CALLS]", XML[:40]):
            assert len(chat.read_calls(start + part * (200_000 // len(part)))[1]) <= 65
    assert time.process_time() - began < 10  # a quadratic reader takes minutes


@pytest.mark.parametrize("name", WAYS)
def test_a_raw_prompt_has_the_ids_that_trl_gives_a_string(tmp_path, name):
    trainer = pytest.importorskip("trl.trainer.grpo_trainer").GRPOTrainer
    theirs = transformers.AutoTokenizer.from_pretrained(WAYS[name](tmp_path))
    chat = read_chat(find_base(str(tmp_path), random_weights=True), [], False)
    own = SimpleNamespace(processing_class=theirs, _tokenizer=theirs)
    for prompt in ("go left", " 12 go\n", f"{theirs.bos_token or ''}go{theirs.eos_token} go"):
        piece = chat.first_turn([Message(RAW, prompt)])
        assert [list(piece.ids)] == trainer._tokenize_prompts(own, [prompt])[0]
        assert "go" in theirs.decode(piece.ids[slice(*piece.spans[0])])


def test_a_reply_to_a_raw_prompt_gets_none_of_the_templates_text(load):
    base, theirs = load("qwen3_5_think")
    chat = read_chat(base, [], True)
    reply = chat.reply_ids(" five", True)
    assert list(reply) == theirs.encode(" five<|im_end|>")
    assert (chat.text(reply, raw=True), chat.text(reply)) == (" five", "<think>\n five")
    more = chat.next_turn([Message(RAW, "\n<|im_end|>")], reply[-1]).ids
    assert theirs.decode(more) == "\n<|im_end|>" and chat.end not in more


@pytest.mark.parametrize(
    ("shared", "tools", "messages", "reason"),
    [
        ([SYSTEM], (), [said(RAW, "a")], "cannot go with a system prompt"),
        ([], TOOLS, [said(RAW, "a")], "or with tools"),
        ([], (), [USER, said(RAW, "a")], "part of a chat"),
        ([], (), [said(RAW, "")], "is empty"),
    ],
)
def test_a_raw_prompt_that_cannot_work_is_refused(load, shared, tools, messages, reason):
    with pytest.raises(InputError, match=reason):
        opening(read_chat(load("qwen3")[0], as_messages(shared), False, tools), messages)
