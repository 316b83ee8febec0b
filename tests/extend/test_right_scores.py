"""A user's world is scored as it is: no cap pays, no NaN is hidden, and no name is clipped."""

import dataclasses
import itertools
import json
import math
import random
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import tribes_jax
from examples.signalling import Listening, Signalling
from tests.extend.test_worlds import Shop, changed
from tests.jobs.running import metrics, read
from tribes_jax import InputError, RunError
from tribes_jax.analysis.write_evaluation import compare
from tribes_jax.cli.main import main
from tribes_jax.envs.own.settings import wrap_rules
from tribes_jax.envs.text_protocol import Reply
from tribes_jax.extend import Observation, WriteWorld
from tribes_jax.rl.write.groups import _with_truncated_last
from tribes_jax.runs.folder import checkpoints, open_run

WRITER = {
    "lora": {"rank": 2, "targets": ["up_proj"]},
    "agent": {
        "kind": "write",
        "menu": True,
        "temperature": 8,
        "max_reply_tokens": 16,
        "max_episode_tokens": 144,
    },
    "rollout": {"worlds": 8, "group_size": 4, "max_in_flight": 8},
    "filter": {"zero_advantage": False},
    "eval": {"episodes": 16},
}
CHOOSER = {"lora": {"rank": 2, "targets": ["v_proj"]}, "rollout": {"worlds": 8}, "eval": {"episodes": 0}}


class Toll(WriteWorld):
    """Every turn costs 1. Long replies fill the chat, and a reply off the menu would end the game."""

    turns = 6

    def start(self, rng):
        return 0

    def observe(self, state):
        return "Go"

    def menu(self, state):
        return ["1", "2 3 4 5 6 7"]

    def advance(self, rng, state, reply):
        return state + 1, -1.0, reply not in self.menu(state)


class Count(Toll):
    """Only the start of the longer entry would be right."""

    turns = 1

    def advance(self, rng, state, reply):
        return reply == "2 3", float(reply == "2 3"), True

    def scores(self, state):
        return {"success": float(state)}


def episode_of(rules):
    world = wrap_rules(rules, "a:b")
    return world, world.start([world.training_task(0, 0)])[0]


def test_a_full_chat_saves_no_cost_and_is_counted_in_every_printout(tmp_path, capsys):
    run = tribes_jax.train(out=tmp_path, updates=1, env={"name": Toll}, **WRITER)
    (record,), lines = metrics(run), capsys.readouterr().out.splitlines()
    assert record["reward"] == -6 and 0 < record["overflowed_episodes"] < 8 and record["grad_norm"] < 1e-6
    assert set(read(run / "evaluation-0001.json")["episode_scores"]["reward"]) == {-6}
    scored = [line for line in lines if "-6.000" in line and "random" not in line]
    assert len(scored) == 5 and all(" cut " in line for line in scored)
    for flags in (["--all-snapshots"], ["--against", str(run / "evaluation-0000.json")]):
        assert main(["eval", "--checkpoint", str(run), *flags]) == 0
        assert "episodes cut at --agent.max-episode-tokens" in capsys.readouterr().out


def test_a_cut_reply_is_not_an_answer(capsys):
    result = tribes_jax.evaluate("base", env={"name": Count}, agent=WRITER["agent"] | {"max_reply_tokens": 3})
    assert result["metrics"]["reward"]["mean"] == result["metrics"]["success"]["mean"] == 0
    assert result["cut_replies"] and f"{result['cut_replies']} replies cut at" in capsys.readouterr().out
    world, episode = episode_of(Count())
    world.advance([episode], [[Reply(0, "2 3", cut=True)]])
    assert episode.outcome()[:2] == ({"game": 0}, {"success": 0})


@pytest.mark.parametrize("seed", range(20))
def test_the_turns_after_a_cut_cost_and_never_pay(seed):
    chance = random.Random(seed)
    pay, played = [chance.uniform(-1, 1) for _ in range(6)], chance.randrange(6)
    world, episode = episode_of(changed(Toll, advance=lambda _, rng, n, reply: (n + 1, pay[n], False)))
    for _ in range(played):
        world.advance([episode], [[Reply(0, "1")]])
    episode.overflow(0)
    expected = sum(pay[:played]) + sum(min(own, 0) for own in pay[played:])
    assert episode.outcome().rewards["game"] == pytest.approx(expected) and expected <= sum(pay) + 1e-9


def test_a_world_is_told_of_cuts_and_may_price_them():
    told = []

    def advance_cut(_, rng, state, reply):
        told.append(reply)
        return state, 0.25, reply is None

    world, episode = episode_of(changed(Toll, advance_cut=advance_cut))
    world.advance([episode], [[Reply(0, "2 3", cut=True)]])
    episode.overflow(0)
    assert told == ["2 3", None] and episode.outcome().rewards == {"game": 0.5} and not world.ranks_cuts_last


class Escape(Toll):
    """Any finished reply costs 1, and an empty one, which the menu does not offer, nothing."""

    turns = 1

    def advance(self, rng, state, reply):
        return state, -float(bool(reply)), True


@pytest.mark.parametrize(("rules", "reward"), [(Escape, -1), pytest.param(Toll, -6, marks=pytest.mark.slow)])
def test_under_a_menu_a_cut_reply_escapes_no_cost_and_the_report_counts_it(rules, reward, tmp_path, capsys):
    settings = WRITER | {"agent": WRITER["agent"] | {"max_reply_tokens": 4}}
    (record,) = metrics(tribes_jax.train(out=tmp_path / "run", updates=1, env={"name": rules}, **settings))
    assert record["cut_replies"] and record["reward"] == reward and record["grad_norm"] < 1e-6
    capsys.readouterr()
    assert main(["report", str(tmp_path / "run"), "--no-scripted", "--out", str(tmp_path / "report")]) == 0
    assert "replies cut at" in capsys.readouterr().out
    assert "replies cut at" in (tmp_path / "report" / "report.html").read_text()


@pytest.mark.parametrize("seed", range(20))
def test_no_episode_ranks_above_one_that_lost_less_to_the_caps(seed):
    chance = random.Random(seed)
    in_order = [(False, 6, 0), (False, 2, 1), (False, 6, 2), (True, 5, 0), (True, 1, 0)][
        chance.randrange(3) :
    ]
    episodes = [
        SimpleNamespace(overflowed=full, played_turns=[0] * turns, cut_replies=cuts)
        for full, turns, cuts in in_order
    ]
    rewards = [chance.uniform(-6, 6) for _ in episodes]
    assert _with_truncated_last(rewards, episodes) == list(itertools.accumulate(rewards, min))
    assert _with_truncated_last(rewards, episodes[:1] * len(rewards)) == rewards


def test_a_score_that_counts_mistakes_is_not_made_perfect_by_a_cut():
    _, episode = episode_of(changed(Toll, scores=lambda _, turns: {"mistakes": turns}))
    episode.overflow(0)
    assert episode.outcome().metrics == {"mistakes": 6}


def test_an_evaluation_in_which_no_turn_fits_is_refused():
    with pytest.raises(RunError, match="max-episode-tokens"):
        tribes_jax.evaluate("base", env={"name": Toll}, agent={"kind": "write", "max_episode_tokens": 16})


@dataclasses.dataclass
class Judged(WriteWorld):
    reward: str = "1"
    score: str = "1"
    prompt: str = "Say yes."
    turns = 1

    def start(self, rng):
        return rng.random() < 0.5

    def observe(self, state):
        return self.prompt

    def advance(self, rng, state, reply):
        return state, float(self.reward) if state else 1.0, True

    def scores(self, state):
        return dict.fromkeys(("progress", "success", "lifetime", "grounding"), float(self.score))

    def scripted(self):
        return {"agreeable": lambda rng, state: "yes"}


def judged(**settings):
    return tribes_jax.evaluate("agreeable", env={"name": Judged, **settings}, agent={"kind": "write"})


@pytest.mark.parametrize("bad", ["nan", "inf", "-inf"])
@pytest.mark.parametrize("setting", ["reward", "score"])
def test_a_text_policys_evaluation_stops_at_a_number_that_is_not_finite(setting, bad):
    with pytest.raises(RunError, match=r"Judged gave a .* that is not finite"):
        judged(**{setting: bad})


def test_no_name_of_a_users_score_is_clipped():
    assert [score["mean"] for score in judged(score="7")["metrics"].values()] == [1, 7, 7, 7, 7]
    result = tribes_jax.evaluate("random", env={"name": Faulty}, episodes=4)
    assert result["metrics"]["lifetime"]["mean"] == result["teams"]["policy"]["lifetime"]["mean"] == -6


def test_other_prompts_are_not_paired():
    first, other = judged(), judged(prompt="Say no.")
    assert compare(first, judged(reward="3"))["reward"]["mean"] > 0
    unstamped = json.loads(json.dumps(first | {"prompt_digest": None}))  # as version 1 wrote it
    assert compare(unstamped, first)["reward"]["mean"] == 0
    for earlier in (first, unstamped):
        with pytest.raises(InputError, match="different tasks"):
            compare(earlier, other)


def test_prompts_differ_by_the_instructions_and_after_the_first_turn():
    def prompts(**members):
        world = wrap_rules(changed(Toll, **members), "")
        return world.prompts([world.held_out_task(0, 0)])

    assert prompts() == prompts() != prompts(instructions="Be brief.")
    assert prompts() != prompts(observe=lambda _, state: "Stop" if state else "Go")


def test_held_out_tasks_can_come_from_a_split_of_their_own():
    world = wrap_rules(
        changed(Judged, start=lambda *_: "train", start_held_out=lambda *_: "test", observe=lambda _, s: s),
        "",
    )
    episodes = world.start([world.training_task(0, 0), world.held_out_task(0, 0)])
    assert [episode.requests[0].messages[0].content for episode in episodes] == ["train", "test"]


@dataclasses.dataclass
class Faulty(Shop):
    """It goes wrong in its second tick."""

    fault: str = "nothing"

    def observe(self, state):
        value = {"high": 3, "negative": -1, "empty": 0}.get(self.fault, 1)
        return Observation(True, jnp.array([[0, 1, 2], [0, 0, jnp.where(state["sold"] == 2, value, 1)]]))

    def advance(self, key, state, action):
        state, reward, over = super().advance(key, state, action)
        return state, jnp.where((state["sold"] == 4) & (self.fault == "reward"), math.nan, reward), over

    def scores(self, state):
        return {"lifetime": math.inf if self.fault == "score" else -state["sold"]}


FAULTS = {
    "high": "fact 2 takes a value outside 0 to 2",
    "negative": "fact 2 takes a value outside 0 to 2",
    "empty": "nothing on its menu",
    "reward": "reward is not finite",
    "score": r"scores\(\)\['lifetime'\] is not finite",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_choose_worlds_fault_is_named_by_evaluation_and_replay(fault, tmp_path, capsys):
    with pytest.raises(RunError, match=FAULTS[fault]):
        tribes_jax.evaluate("random", env={"name": Faulty, "fault": fault}, episodes=4)
    flags = ["--env.name", f"{__name__}:Faulty", "--env.fault", fault, "--out", str(tmp_path / "a.json")]
    assert main(["replay", "random", *flags]) == 1 and "Faulty." in capsys.readouterr().err


def test_training_names_the_world_and_learns_nothing_from_it(tmp_path):
    with pytest.raises(RunError, match=r"Faulty.advance\(\)'s reward is not finite"):
        tribes_jax.train(out=tmp_path, updates=2, env={"name": Faulty, "fault": "reward"}, **CHOOSER)
    assert not metrics(tmp_path) and not checkpoints(tmp_path)
    tribes_jax.train(resume=tmp_path, updates=0)
    policy = tribes_jax.load_policy(tmp_path)
    obs = policy.world.reset(jax.random.key(0))[1].obs
    obs = obs._replace(facts=obs.facts.at[1, 1].set(9))
    with pytest.raises(InputError, match="Fact 1"):
        policy.probabilities(obs)
    assert jnp.isnan(jax.jit(policy.probabilities)(obs)).any(axis=(1, 2)).tolist() == [False, True]


def test_each_team_may_have_its_own_individual_weight():
    assert wrap_rules(changed(Signalling, individual_weight=(0, 0.5)), "").individual_weights == (0, 0.5)
    for bad in ((1,), (0, 2), "1", None):
        with pytest.raises(InputError, match="one for each of the 2 teams"):
            wrap_rules(changed(Signalling, individual_weight=bad), "")


@pytest.mark.parametrize("stated", [{"team_size": 2}, {"individual_weight": 0.5}])
def test_a_write_world_with_units_is_refused(stated):
    with pytest.raises(InputError, match=f"sets {next(iter(stated))}"):
        wrap_rules(changed(Listening, **stated), "")


@pytest.mark.parametrize("world", ["babyai", "diplomacy", "examples.signalling:Signalling"])
@pytest.mark.parametrize("study", ["generalisation random", "cooperation random", "schelling"])
def test_a_study_of_another_world_is_refused(world, study, capsys):
    assert main(["study", *study.split(), "--env.name", world]) == 2
    assert "is for Tribes" in capsys.readouterr().err


def test_the_kl_after_a_warm_start_is_to_that_start_also_after_a_resume(tmp_path):
    settings = WRITER | {"env": {"name": Escape}, "eval": {"episodes": 0}}
    taught = {"loss": {"objective": "imitation"}, "optim": {"lr": 0.1}}
    source = tribes_jax.train(out=tmp_path / "sft", updates=2, **settings, **taught)
    loss = {"objective": "dppo", "base_kl": 0.1}
    run = tribes_jax.train(warm_start=source, out=tmp_path / "rl", updates=1, loss=loss, optim={"lr": 0})
    tribes_jax.train(resume=run, updates=2)
    assert all(record["base_kl"] < 1e-8 and record["grad_norm"] < 1e-4 for record in metrics(run))
    bare = tribes_jax.train(resume=source, updates=3, loss=loss)
    assert metrics(bare)[-1]["base_kl"] > 1e-4 and "reference" not in open_run(bare).arrays()
