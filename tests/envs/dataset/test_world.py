"""A data set's tasks, its tool calls, and what its reward functions see."""

import asyncio
import json

import pytest

from tests.envs.scripted import play, shown
from tribes_jax.api import _overrides
from tribes_jax.config.presets import load_config
from tribes_jax.errors import InputError, RunError

ROWS = [{"prompt": f"Add {n} and 1.", "answer": n + 1} for n in range(20)]


def zero(completions):
    return [0] * len(completions)


def config(agent=None, **env):
    sections = {"env": {"name": "dataset", "train": ROWS, "rewards": zero, **env}, "agent": agent or {}}
    return load_config(None, _overrides(sections))


def seen_by_rewards(reply, **env):
    seen = {}

    def witness(**keywords):
        seen.update(keywords)
        return [1] * len(keywords["prompts"])

    return seen, play(config(rewards=witness, **env), reply, count=2)


def test_the_world_brings_its_agent_and_its_defaults():
    found = config()
    assert (found.agent.kind, found.rollout.group_size, found.eval.rollouts_per_task) == ("write", 8, 1)
    assert found.optim.decay_updates == 0  # and nothing of the default preset


@pytest.mark.parametrize("seed", range(3))
def test_each_epoch_has_each_training_row_once_and_no_test_row(seed):
    world = config().env.text_world()
    test = {world.held_out_task(seed, n).data["row"] for n in range(world.benchmark_tasks)}
    epochs = [[world.training_task(seed, 18 * epoch + n).data["row"] for n in range(18)] for epoch in (0, 1)]
    assert len(test) == 2 and epochs[0] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(set(range(20)) - test)


def test_a_column_that_is_text_in_only_one_file_is_reported():
    (note,) = config(test=[{"prompt": "Add 50 and 1.", "answer": "51"}]).env.text_world().check()
    assert "'answer' has 1 in" in note and "but '51' in" in note
    assert not config(test=[{"prompt": "Add 50 and 1.", "answer": 51.0}]).env.text_world().check()


def test_a_test_prompt_in_the_training_rows_is_reported_and_not_trained_on():
    world = config(test=ROWS[3:5]).env.text_world()
    assert "2 training rows have a test prompt" in world.check()[0]
    assert not {3, 4} & {world.training_task(0, n).data["row"] for n in range(54)}


def test_a_string_prompt_gives_the_whole_reply_as_a_string():
    text = "<think>hm</think> 7"
    seen, episodes = seen_by_rewards(lambda episode: text)
    assert seen["completions"] == [text] * 2
    assert seen["prompts"] == [f"Add {answer - 1} and 1." for answer in seen["answer"]]
    assert seen["completion_ids"] == [own.ids[own.sampled].tolist() for own in episodes]
    assert episodes[0].outcome.metrics == {"rewards/witness": 1}


def test_a_chat_gives_a_list_of_messages():
    chat = [{"role": role, "content": role} for role in ("system", "user", "assistant")]
    rows = [{"prompt": [*chat, {"role": "user", "content": row["prompt"]}]} for row in ROWS]
    seen, episodes = seen_by_rewards(lambda episode: "7", train=rows)
    assert seen["completions"] == [[{"role": "assistant", "content": "7"}]] * 2
    assert seen["prompts"][0][:3] == chat
    assert len(episodes[0].turns) == 1  # the prompt's own assistant message is not trained on


def test_a_raw_prompt_has_no_template():
    plain, raw = (seen_by_rewards(lambda episode: " 7", raw_prompts=own)[1][0] for own in (False, True))
    assert raw.spans[0][0] == 0 < plain.spans[0][0] and raw.spans[0][1] == raw.turns[0].start
    assert raw.messages[-1].content == " 7"


def test_a_reply_that_no_function_applies_to_is_left_out():
    episodes = play(config(rewards=lambda answer: [None, 1, 1, 1]), lambda episode: "7", retries=2)
    assert [own.outcome.stop for own in episodes] == ["unscored", *["game_done"] * 3]


def test_a_prompt_with_no_room_is_named():
    with pytest.raises(InputError, match=r"The prompt of train\S*, \w+ \d+ leaves no room"):
        play(config({"max_episode_tokens": 16}), lambda episode: "one two three " * 9)


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


async def nap(seconds: float) -> str:
    """Sleep.

    Args:
        seconds: How long.
    """
    await asyncio.sleep(seconds)
    return "<|im_end|>awake"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def calling(text):
    return lambda episode: text if episode.requests[0].messages[-1].role == "user" else shown(episode)


def test_tools_are_called_and_their_results_are_masked():
    text = "Hm.\n" + "\n".join([call("add", a=2, b=3), call("add", a=2), call("mul"), call("nap", seconds=0)])
    seen, (episode, _) = seen_by_rewards(calling(text), tools=[add, nap])
    first, *results, last = seen["completions"][0]
    assert first["content"].strip() == "Hm."
    assert first["tool_calls"][0] == {
        "type": "function",
        "function": {"name": "add", "arguments": {"a": 2, "b": 3}},
    }
    assert [own["name"] for own in results] == ["add", "add", "mul", "nap"]
    assert results[0]["content"] == "5" and "missing 1 required" in results[1]["content"]
    assert results[2]["content"] == "{'error': 'Tool mul not found.'}"
    assert last == {"role": "assistant", "content": "<|im_end|>awake"}
    assert (episode.outcome.metrics["tool_calls"], episode.outcome.metrics["tool_failures"]) == (4, 2)
    spans = [
        span for message, span in zip(episode.messages, episode.spans, strict=True) if message.role == "tool"
    ]
    assert len(spans) == 4 and all(
        stop > start and not episode.sampled[start:stop].any() for start, stop in spans
    )


def test_a_tools_result_is_never_taken_for_the_answer():
    seen, episodes = seen_by_rewards(lambda episode: call("add", a=2, b=3), tools=add, max_tool_rounds=999)
    assert episodes[0].outcome.stop == "max_total_tokens"
    assert seen["completions"][0][-1] == {"role": "assistant", "content": ""}


def test_rounds_of_calls_are_limited():
    _, (episode, _) = seen_by_rewards(lambda episode: call("add", a=1, b=1), tools=add, max_tool_rounds=2)
    assert (len(episode.turns), episode.outcome.stop, episode.outcome.metrics["tool_calls"]) == (
        3,
        "max_turns",
        2,
    )


def test_a_tool_that_hangs_is_named():
    with pytest.raises(RunError, match="The tool nap did not return"):
        play(config(tools=nap, call_timeout=0.2), calling(call("nap", seconds=600)))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"train": None}, "--env.train FILE"),
        ({"train": "nowhere.jsonl"}, "nowhere.jsonl"),
        ({"rewards": []}, "--env.rewards package"),
        ({"rewards": "correct"}, "give package.module:name"),
        ({"rewards": [zero, zero]}, "twice"),
        ({"reward_weights": [1, 2]}, "2 weights for 1"),
        ({"rewards": lambda answer: [], "test": [{"prompt": "a"}]}, "needs the argument 'answer'"),
        ({"tools": add, "raw_prompts": True}, "Tools need the chat template"),
    ],
)
def test_bad_input(env, message):
    with pytest.raises(InputError, match=message):
        config(**env).env.text_world().check()
