import json
import random
from functools import cache

import numpy as np
import pytest

from tests.agents.write.families import TOOLS, as_messages, calling, family, oracle, result, said
from tribes_jax.agents.write.chat import read_chat
from tribes_jax.agents.write.demonstrations import demonstration
from tribes_jax.envs.text_protocol import Outcome, Task
from tribes_jax.errors import InputError

TASK = Task("any", {})
SYSTEM, USER, AGAIN = said("system", "Be brief."), said("user", " What is 2 + 3?\n"), said("user", "Why?")
ANSWER, CALL = said("assistant", 'It is "five".'), calling(("add", {"a": 2, "b": 3.5}))
WITH_TOOLS = [
    "qwen2_5",
    "qwen3",
    "qwen3_5_think",
    "llama3_1",
    "llama3_2",
    "mistral_nemo",
    "mistral_medium_3_5",
]
NAMES = [*WITH_TOOLS, "gemma3", "llama3", "mistral", "smollm2"]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    return cache(lambda name: family(tmp_path_factory.mktemp(name), name))


def random_chat(generator, name):
    def text():
        return "".join(generator.choices(["five", " ", "\n", '"', "é", "<b>"], k=generator.randrange(4)))

    def thought():
        return generator.choice(["", "<think>\nAdd.\n</think>\n\n"]) if name.startswith("qwen3") else ""

    messages = [SYSTEM] * (generator.random() < 0.5 and not name.startswith("mistral_nemo"))
    for n in range(generator.randint(1, 3)):
        messages.append(said("user", f"{text()}{n}"))
        for _ in range(generator.randrange(3) * name.startswith(tuple(WITH_TOOLS))):
            messages += [calling(("note", {"text": text()}), content=thought()), result(text(), "note")]
        messages.append(said("assistant", f"{thought()}It{text()}."))
    return messages


def chat_for(base, name, messages, generator):
    shared = messages[:1] if messages[0] == SYSTEM and generator.random() < 0.5 else []
    return read_chat(base, as_messages(shared), True, TOOLS * name.startswith(tuple(WITH_TOOLS)))


def replies(theirs, own):
    return [theirs.decode(own.ids[turn.start : turn.stop]) for turn in own.turns]


@pytest.mark.parametrize("name", NAMES)
def test_a_chat_has_transformers_ids_and_only_its_replies_are_trained(load, name):
    (base, theirs), generator = load(name), random.Random(0)
    for _ in range(10):
        messages = random_chat(generator, name)
        chat = chat_for(base, name, messages, generator)
        own = demonstration(chat, TASK, messages)
        assert own.ids.tolist() == oracle(theirs, messages, chat.tools, True, prompt=False)
        assert tuple(own.ids[: own.prefix_length]) == chat.shared_prefix.ids
        assert [message.role for message in own.messages] == [message["role"] for message in messages]
        assert own.sampled.sum() == sum(turn.stop - turn.start for turn in own.turns)
        assert not own.sampled[: own.prefix_length + 1].any() and not own.logprobs.any()
        assert own.outcome == Outcome({}, {}, "game_done")
        asked = [message for message in messages if message["role"] == "assistant"]
        for message, turn in zip(asked, own.turns, strict=True):
            assert own.ids[turn.stop - 1] in chat.stop
            beside, calls = chat.read_calls(theirs.decode(own.ids[turn.start : turn.stop - 1]))
            made = [call["function"] for call in message.get("tool_calls", [])]
            assert [{"name": call.name, "arguments": call.arguments} for call in calls] == made
            assert beside.split("</think>")[-1].strip() == message["content"].split("</think>")[-1].strip()


@pytest.mark.parametrize("name", [f"{name}_training" for name in NAMES])
def test_the_mask_is_transformers_on_trls_training_templates(load, name):
    """Theirs may also take the line break after the stop token, which no model writes."""
    (base, theirs), generator = load(name), random.Random(1)
    for _ in range(6):
        messages = random_chat(generator, name)
        chat = chat_for(base, name, messages, generator)
        options = {"return_dict": True, "return_assistant_tokens_mask": True}
        expected = oracle(theirs, messages, chat.tools, True, prompt=False, **options)
        own, mask = demonstration(chat, TASK, messages), np.array(expected["assistant_masks"], bool)
        assert own.ids.tolist() == expected["input_ids"]
        for turn in own.turns:
            if theirs.decode(own.ids[turn.stop : turn.stop + 1]) == "\n":
                mask[turn.stop] = False
            mask[turn.start] |= theirs.decode(own.ids[turn.start]) == "\n\n"  # half of it is the prompt's
        assert theirs.decode(own.ids[own.sampled]) == theirs.decode(own.ids[mask])
        assert (own.sampled == mask).all()


@pytest.mark.parametrize("name", [*NAMES, "mistral_7b_v0_3"])
def test_one_reply_is_trained_on_the_ids_of_a_sampled_one(load, name):
    chat = read_chat(load(name)[0], as_messages([SYSTEM]), False)
    prompt = [*chat.shared_prefix.ids, *chat.first_turn(as_messages([USER])).ids]
    own = demonstration(chat, TASK, [USER, ANSWER])
    assert own.ids[: own.turns[0].start].tolist() == prompt
    assert tuple(own.ids[own.sampled]) == chat.reply_ids(ANSWER["content"])


@pytest.mark.parametrize("shared", [[], [SYSTEM]])
def test_earlier_replies_can_be_left_untrained(load, shared):
    base, theirs = load("qwen2_5")
    chat, messages = read_chat(base, as_messages(shared), False), [SYSTEM, USER, ANSWER, AGAIN]
    messages.append(said("assistant", "So."))
    assert replies(theirs, demonstration(chat, TASK, messages, 2)) == [
        'It is "five".<|im_end|>',
        "So.<|im_end|>",
    ]
    assert replies(theirs, demonstration(chat, TASK, messages, 3)) == ["So.<|im_end|>"]


def test_other_forms_of_a_message_give_the_same_ids(load):
    chat = read_chat(load("qwen3")[0], [], True, TOOLS)
    function = {"name": "add", "arguments": json.dumps({"a": 2, "b": 3.5})}
    others = [
        said("user", [{"type": "text", "text": USER["content"]}]) | {"tool_calls": None},
        said("assistant", None) | {"tool_calls": [{"function": function}]},
        said("tool", "5.5"),
        ANSWER | {"reasoning_content": "Done."},
    ]
    usual = [USER, CALL, result("5.5"), said("assistant", f"<think>Done.</think>{ANSWER['content']}")]
    assert demonstration(chat, TASK, others).ids.tolist() == demonstration(chat, TASK, usual).ids.tolist()


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_no_text_of_a_demonstration_becomes_a_control_token(load, name):
    chat = read_chat(load(name)[0], [], True, TOOLS)

    def controls(text):
        call = calling((text, {text: text, "tags": [text]})) | {"reasoning_content": text}
        messages = [
            said("user", text),
            call,
            result(text, text),
            said("assistant", text.replace("</think>", "")),
        ]
        return [n for n in demonstration(chat, TASK, messages).ids if n in chat.controls.values()]

    assert controls(" ".join(chat.controls)) == controls("x<think") == controls("five")


@pytest.mark.parametrize("name", ["qwen3", "mistral"])
@pytest.mark.parametrize(
    ("prompt", "completion"), [("What is 2 + 3?", " five."), ("It is g", "o"), ("a", "")]
)
def test_a_raw_completion_is_split_from_its_prompt_as_in_trl(load, name, prompt, completion):
    base, theirs = load(name)
    chat = read_chat(base, [], True)
    expected, asked = theirs.encode(prompt + completion + theirs.eos_token), theirs.encode(prompt)
    same = next(n for n in range(len(asked), 0, -1) if asked[:n] == expected[:n])
    for ending in ("", theirs.eos_token):
        own = demonstration(
            chat, TASK, [said("user", prompt), said("assistant", completion + ending)], raw=True
        )
        assert own.ids.tolist() == expected
        assert own.sampled.tolist() == [n >= same for n in range(len(expected))]


@pytest.mark.parametrize(
    ("messages", "options", "reason"),
    [
        ([said("system", "Be long."), USER, ANSWER], {}, "system message of its own"),
        ([USER], {}, "no message of the assistant"),
        ([], {}, "no message of the assistant"),
        ([USER, ANSWER], {"first_trained": 2}, "no message of the assistant"),
        ([ANSWER, USER], {}, "speaks before the user"),
        ("hello", {}, "list of messages"),
        ([USER, "five"], {}, 'Message 2 must have a "role"'),
        ([said("human", "a"), ANSWER], {}, 'Message 1 must have a "role"'),
        ([USER, said("assistant", 5)], {}, '"content" of message 2'),
        ([said("user", [{"type": "image"}]), ANSWER], {}, '"content" of message 1'),
        ([USER, ANSWER | {"reasoning_content": 5}], {}, "thought of message 2"),
        ([USER, ANSWER | {"tool_calls": "add"}], {}, "must be a list"),
        ([USER, calling(("add", "{"))], {}, "Each call of message 2"),
        ([USER, ANSWER | {"tool_calls": [7]}], {}, "Each call of message 2"),
        ([USER, CALL, result("5"), ANSWER], {}, "does not show the calls of message 2"),
        ([USER], {"raw": True}, "a prompt and a completion"),
        ([USER, ANSWER], {"raw": True}, "cannot go with a system prompt"),
    ],
)
def test_a_chat_that_cannot_be_trained_on_is_refused(load, messages, options, reason):
    with pytest.raises(InputError, match=reason):
        demonstration(read_chat(load("smollm2")[0], as_messages([SYSTEM]), False), TASK, messages, **options)


def test_a_template_that_ends_a_reply_with_the_next_header_gets_its_stop_token(tmp_path):
    source = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}{% endfor %}"
    source += "{{ '<|assistant|>' if add_generation_prompt }}{# <|user|> #}"
    base, theirs = family(tmp_path, "own", source)
    own = demonstration(read_chat(base, [], False), TASK, [USER, ANSWER, AGAIN, ANSWER])
    assert replies(theirs, own) == ['It is "five".<|user|>'] * 2
