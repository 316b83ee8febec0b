"""reasoning-gym and TextArena, against what those packages give by themselves."""

import re

import pytest

from tests.envs.scripted import play, shown
from tribes_jax.cli.flags import Parser, parse_with_config
from tribes_jax.config.presets import load_config
from tribes_jax.envs.dataset.chats import fingerprint
from tribes_jax.envs.external.reasoning_gym import INSTRUCTIONS, final_answer
from tribes_jax.errors import InputError

reasoning_gym, textarena = pytest.importorskip("reasoning_gym"), pytest.importorskip("textarena")


def config(name, **settings):
    return load_config(None, {"env": {"name": name, **settings}})


def entry(task, name, **options):
    return reasoning_gym.create_dataset(name, seed=task.data["seed"], size=1000, **options)[
        task.data["index"]
    ]


@pytest.mark.parametrize("name", ["chain_sum", "spell_backward", "leg_counting", "list_functions"])
def test_the_right_answer_scores_and_a_wrong_one_does_not(name):
    settings = config("reasoning-gym", task=name, test_size=5)
    world = settings.env.text_world()

    def right(episode):
        return f"So: <answer>{world._entry_of(episode.task)['answer']}</answer>"

    assert [own.reward for own in play(settings, right)] == [1] * 4
    assert [own.reward for own in play(settings, lambda episode: "<answer>none</answer>")] == [0] * 4


RUN_ANSWERS = ["string_insertion", "spiral_matrix", "binary_matrix", "n_queens", "countdown", "puzzle24"]
RUN_ANSWERS += ["simple_integration", "intermediate_integration", "polynomial_multiplication"]


@pytest.mark.parametrize("name", RUN_ANSWERS)
def test_an_answer_is_never_run_as_code_and_a_right_one_still_scores(name, tmp_path):
    world, trace = config("reasoning-gym", task=name, test_size=20).env.text_world(), tmp_path / "ran"
    tasks = [world.held_out_task(0, number) for number in range(world.benchmark_tasks)]
    code = f"__import__('os').mkdir({str(trace)!r})"
    for answer in (code, f" {code}\n", f"{code} + 3!", f"sin({code!r})", repr(code), "exit()"):
        assert world._score(tasks[0], f"<answer>{answer}</answer>") < 1 and not trace.exists()
    for task in tasks:
        found, generator = world._entry_of(task), world._generator(task.data["seed"])
        expected = generator.score_answer(found["answer"], found)
        assert world._score(task, f"<answer>{found['answer']}</answer>") == expected
    generator.score_answer(code, found)
    assert trace.exists(), "this scorer no longer runs answers"


def test_questions_are_the_packages_own_and_partial_credit_is_asked_for():
    def padded(episode):
        found = entry(episode.task, "leg_counting", max_animals=4)
        assert shown(episode) == found["question"]
        return f"<answer>{found['answer']} legs</answer>"

    settings = {"task": "leg_counting", "options": {"max_animals": 4}, "test_size": 5}
    strict, lenient = (
        play(config("reasoning-gym", **settings, partial_credit=own), padded) for own in (0, 1)
    )
    assert all(own.reward == 0 < own.outcome.metrics["score"] < 1 for own in strict)
    assert [own.reward for own in lenient] == [own.outcome.metrics["score"] for own in strict]


def test_no_test_question_is_trained_on_even_where_there_are_few():
    few = {"max_terms": 2, "max_digits": 1}  # 200 questions in all
    world = config("reasoning-gym", options=few).env.text_world()
    test = world.prompts([world.held_out_task(0, n) for n in range(world.benchmark_tasks)])
    training = world.prompts([world.training_task(3, n) for n in range(300)])
    assert len(set(test)) == len(test) > 100 and len(set(training)) > 40 and not {*test} & {*training}
    with pytest.raises(InputError, match="Nearly every question"):
        config("reasoning-gym", options=few, test_size=3000).env.text_world().check()


@pytest.mark.parametrize(
    ("reply", "expected", "found"),
    [
        ("<answer>1</answer> or <answer> 2 </answer> 3", "9", "2"),
        ("5 - 7 = -2.", "9", "-2"),
        ("It is 5-7", "9", "7"),
        ("1,234 in all", "9", "1234"),
        ("<think>4</think>", "9", ""),
        (" cat 2 ", "cat", "cat 2"),
    ],
)
def test_one_answer_is_taken(reply, expected, found):
    assert final_answer(reply, expected) == found


def test_a_warm_up_chat_has_a_test_question_with_or_without_the_instructions():
    world = config("reasoning-gym", test_size=3).env.text_world()
    (question,) = world.prompts([world.held_out_task(0, 1)])
    instructed = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": question}]
    for prompt in (question, instructed):
        assert int.from_bytes(fingerprint(prompt)[0], "little") in world.held_out_prompt_keys()


def test_options_from_flags():
    words = (
        "--env.name reasoning_gym --env.options.max-terms 3 --env.options.operators + - --env.options.on True"
    )
    settings = parse_with_config(Parser("train", "", uses=()), words.split())[1]
    assert settings.env.options == '{"max_terms": 3, "on": true, "operators": ["+", "-"]}'


def bisect(episode):
    low, high = getattr(episode, "bounds", (1, 20))
    guess = (low + high) // 2
    if hint := re.search("target number is (higher|lower)", shown(episode)):
        low, high = (guess + 1, high) if hint[1] == "higher" else (low, guess - 1)
    episode.bounds = low, high
    return f"[{(low + high) // 2}]"


def test_a_game_goes_as_in_textarena_itself():
    episodes = play(config("textarena", game="guessthenumber-v0"), bisect, count=16)
    assert len({len(own.turns) for own in episodes}) > 2
    for episode in episodes:
        game = textarena.make("GuessTheNumber-v0")
        game.reset(num_players=1, seed=episode.task.data["seed"])
        for asked, said in zip(episode.messages[::2], episode.messages[1::2], strict=True):
            assert game.get_observation()[1].endswith(asked.content)
            done, _ = game.step(said.content)
        assert done and episode.reward == game.close()[0][0] == episode.outcome.metrics["success"] == 1
        assert sum("You are playing" in own.content for own in episode.messages) == 1


def test_a_full_context_costs_what_invalid_moves_do():
    settings = load_config(None, {"env.name": "textarena", "agent.max_episode_tokens": 16})
    (episode,) = play(settings, bisect, count=1)
    assert (episode.outcome.stop, episode.outcome.metrics["ended_by_invalid_move"]) == ("max_total_tokens", 1)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("reasoning-gym", {"task": "chainsum"}, "nearest is chain_sum"),
        ("reasoning-gym", {"options": {"max_term": 3}}, "Did you mean max_terms"),
        ("reasoning-gym", {"options": {"max_terms": 1}}, "max_terms must be >= min_terms"),
        ("reasoning-gym", {"options": "max_terms=3"}, "--env.options.NAME VALUE"),
        ("textarena", {"game": "GuessTheNumber"}, "nearest is GuessTheNumber-v0"),
        ("textarena", {"game": "TicTacToe-v0", "num_players": 1}, "refuses to start"),
        ("textarena", {"game": "TwentyQuestions-v0"}, "paid API"),
        ("textarena", {"options": {"colour": 1}}, "colour"),
    ],
)
def test_bad_input(name, settings, message):
    with pytest.raises(InputError, match=message):
        config(name, **settings).env.text_world().check()
