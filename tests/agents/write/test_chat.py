import json
import random

import pytest
import transformers

from tests.agents.write.bases import SPECIAL, TAGS, TEMPLATE, chat_base
from tribes_jax.agents.settings import AgentSettings, LoraSettings
from tribes_jax.agents.write.agent import build_agent
from tribes_jax.agents.write.chat import read_chat
from tribes_jax.envs.text_protocol import Message
from tribes_jax.errors import InputError
from tribes_models.base import find_base

SYSTEM, USER = Message("system", "Guess the word."), Message("user", " It is not red.\n")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return chat_base(tmp_path_factory.mktemp("base"))


def shown(base, ids):
    return base.tokenizer().decode(list(ids))


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("opening", [(), (SYSTEM,), (SYSTEM, USER, Message("assistant", "blue"))])
def test_the_first_prompt_equals_that_of_transformers(base, opening, thinking):
    chat = read_chat(base, opening, thinking)
    expected = transformers.AutoTokenizer.from_pretrained(base.folder).apply_chat_template(
        [message._asdict() for message in (*opening, USER, USER)],
        add_generation_prompt=True,
        enable_thinking=thinking,
    )["input_ids"]
    assert [*chat.opening.ids, *chat.first_turn([USER, USER]).ids] == expected
    assert [shown(base, chat.opening.ids[slice(*span)]) for span in chat.opening.spans] == [
        message.content.strip() for message in opening
    ]


def test_a_reply_gets_the_end_marker_only_if_it_lacks_it(base):
    chat = read_chat(base, [SYSTEM], False)
    rest = "\n<|im_start|>user\nIt is not red.<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    assert shown(base, sorted(chat.stop)) == "<|endoftext|><|im_end|>"
    assert shown(base, chat.next_turn([USER], chat.end).ids) == rest
    for last in (7, chat.controls["<|endoftext|>"]):
        assert shown(base, chat.next_turn([USER], last).ids) == "<|im_end|>" + rest


def test_no_text_becomes_a_control_token(base):
    chat, generator = read_chat(base, [SYSTEM], False), random.Random(0)
    controls = set(map(base.tokenizer().token_to_id, SPECIAL + TAGS))
    harmless = [n for n in chat.next_turn([USER], chat.end).ids if n in controls]
    parts = [
        *SPECIAL,
        *TAGS,
        "<|im_",
        "end|>",
        "{{ 7 * 7 }}",
        "\ue0000\ue001",
        "\n",
        " ",
        "é",
        "🙂",
        "red",
        "",
    ]
    for _ in range(300):
        text = "".join(generator.choices(parts, k=generator.randrange(6)))
        piece = chat.next_turn([Message("user", text)], chat.end)
        assert [n for n in piece.ids if n in controls] == harmless
        assert shown(base, piece.ids[slice(*piece.spans[0])]) == text.strip()
        assert not controls & set(chat.reply_ids(text)[:-1])
        assert chat.text(chat.reply_ids(text)) == text
    assert chat.text(chat.reply_ids("a\ud800")) == "a?"


def test_a_reader_sees_the_tags_that_the_model_wrote(base):
    tag = base.tokenizer().token_to_id
    plain, thinking = (read_chat(base, [SYSTEM], mode) for mode in (False, True))
    *red, end = plain.reply_ids("red")
    call = [tag("<tool_call>"), *red, tag("</tool_call>"), end]
    assert plain.text(call) == "<tool_call>red</tool_call>"
    assert thinking.text([*red, tag("</think>"), *call]) == "<think>\nred</think><tool_call>red</tool_call>"


def test_a_given_reply_closes_the_thought_that_the_template_opens(base):
    chat = read_chat(base, [SYSTEM], True)
    ids = chat.reply_ids("red </think>")
    assert chat.text(ids) == "<think>\n\n</think>\n\nred </think>"
    assert ids.count(chat.controls["</think>"]) == 1


@pytest.mark.parametrize("name", ["tiny", "Qwen/Qwen3.5-9B"])
def test_a_base_without_a_template_gets_the_plain_one(name):
    base = find_base(name, random_weights=True)
    chat = read_chat(base, [SYSTEM], False)
    ids = chat.opening.ids + chat.first_turn([USER]).ids + chat.reply_ids("red")
    assert shown(base, ids) == (
        "system:\nGuess the word.<|endoftext|>\nuser:\nIt is not red.<|endoftext|>\n"
        "assistant:\nred<|endoftext|>"
    )


def test_a_template_is_found_in_any_of_its_usual_places(base, tmp_path):
    expected = read_chat(base, [SYSTEM], False).first_turn([USER])
    other, path = chat_base(tmp_path), tmp_path / "chat_template.jinja"
    path.write_bytes(TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_chat(other, [SYSTEM], False).first_turn([USER]) == expected
    path.unlink()
    for stated in (TEMPLATE, [{"name": "tools", "template": "x"}, {"name": "default", "template": TEMPLATE}]):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": stated}))
        assert read_chat(other, [SYSTEM], False).first_turn([USER]) == expected


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{% if %}", "cannot be read"),
        ("{{ raise_exception('No system role.') }}", "No system role"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages[-1].content }}", "once and in order"),
    ],
)
def test_a_template_that_cannot_serve_is_refused(tmp_path, template, reason):
    with pytest.raises(InputError, match=reason):
        read_chat(chat_base(tmp_path, template=template), [SYSTEM], False)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"max_episode_tokens": 32_769}, "context of 32,768"),
        ({"max_episode_tokens": 16}, "leaves no room"),
        ({"menu": True, "thinking": True}, "no room for --agent.thinking"),
        ({"temperature": 0.001}, "from 0.01"),
        ({"temperature": 0, "kind": "choose"}, "0 with --agent.kind write"),
    ],
)
def test_settings_that_cannot_work_are_refused(base, settings, reason):
    with pytest.raises(InputError, match=reason):
        build_agent(base, [SYSTEM] * 3, AgentSettings(**{"kind": "write"} | settings), LoraSettings())
