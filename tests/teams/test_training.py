"""Kuhn poker from the first flag to the export, with an adapter for each seat and a league."""

import copy
import json
import shutil
from collections import defaultdict

import numpy as np
import pytest

import tribes_jax
from tests.envs.diplomacy.press.mock_server import MockServer, said
from tests.jobs.running import metrics, read, refusal, state
from tests.teams.worlds import KUHN
from tribes_jax import InputError
from tribes_jax.cli.main import main
from tribes_jax.runs.checkpoints import leaves
from tribes_jax.runs.folder import open_run

LEAGUE = {"league": {"size": 2, "every": 1}, "checkpoint": {"every": 1, "keep": 9, "adapters_every": 2}}
FLAGS = ("--env.name", KUHN["env"]["name"])


def train(out, updates=4, **changes):
    sections = {name: KUHN.get(name, {}) | changes.get(name, {}) for name in KUHN | changes}
    return tribes_jax.train(out=out, updates=updates, **copy.deepcopy(sections))


def run_command(*words):
    assert main(list(map(str, words))) == 0


def traces(run, update):
    return list(map(json.loads, (run / f"rollouts/step_{update}/traces.jsonl").read_text().splitlines()))


def banks(run):
    return np.concatenate([leaf.reshape(len(leaf), -1) for _, leaf in leaves(open_run(run).banks())], axis=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("teams") / "run", **LEAGUE)


def test_each_seat_has_its_own_baseline_and_snapshots_are_not_trained_on(run):
    seats_of_group = []
    for update in range(1, 5):
        groups = defaultdict(lambda: defaultdict(list))
        for own in traces(run, update):
            assert own["team"] == own["seat"]
            groups[own["group"]][own["seat"]].append(own)
        for group in groups.values():
            seats_of_group.append(len(group))
            for members in group.values():
                rewards = np.array([own["reward"] for own in members])
                assert [own["advantage"] for own in members] == pytest.approx(rewards - rewards.mean())
    assert set(seats_of_group) == {1, 2}
    assert max(own["sampler_drift"] for own in metrics(run)) < 1e-4
    assert "reward first " in (log := (run / "logs/train.log").read_text()) and "against random" in log


def test_the_pool_is_in_the_checkpoint_and_a_resume_is_exact(run, tmp_path):
    arrays = open_run(run).arrays()
    assert sorted(arrays["league"]["updates"].tolist()) == [3, 4]
    older = dict(leaves(arrays["league"]["banks"]))
    for name, leaf in leaves(open_run(f"{run}@3").banks()):
        assert np.array_equal(older[name][arrays["league"]["updates"].argmin()], leaf)
    fork = tribes_jax.train(resume=f"{run}@2", out=tmp_path / "fork")
    assert state(fork) == state(run) and metrics(fork) == metrics(run)


def test_a_team_s_adapter_moves_only_with_its_own_rewards(tmp_path):
    env = {"name": "tests.teams.worlds:OneSided"}
    run = train(tmp_path / "run", 1, env=env, eval={"episodes": 0})
    factors = [leaf for name, leaf in leaves(open_run(run).banks()) if name.endswith("/b")]
    assert [any(leaf[team].any() for leaf in factors) for team in range(2)] == [False, True]


def test_a_run_is_scored_in_each_seat_against_the_opponent_or_in_a_given_lineup(run):
    stored, alone = read(run / "evaluation-0004.json"), tribes_jax.evaluate(run)
    assert alone["opponent"] == "random" and alone["teams"] == stored["teams"]
    for lineup, seat in (([run, "random"], "first"), (["random", run], "second")):
        found = tribes_jax.evaluate(lineup)
        assert found["teams"][seat] == alone["teams"][seat] and found["metrics"]["reward"]["mean"] == 0
    assert tribes_jax.evaluate(run, eval={"opponent": "self"})["metrics"]["reward"]["mean"] == 0


def test_cross_play_rates_the_snapshots_and_the_report_draws_it(run, tmp_path):
    run_command("study", "cross-play", run, "--episodes", 8, "--out", tmp_path / "study")
    found = read(tmp_path / "study/cross-play.json")
    assert [own["player"].rpartition("/")[2] for own in found["ratings"]] == ["step_2", "step_4", "random"]
    table = np.reshape([own["win_rate"]["mean"] for own in found["pairs"]], (3, 3))
    assert table + table.T == pytest.approx(np.ones((3, 3)))
    assert found["pairs"][5]["reward"] == pytest.approx(
        read(run / "evaluation-0004.json")["metrics"]["reward"]
    )
    run_command("report", run, tmp_path / "study", "--out", tmp_path / "report")
    assert {"ratings-1.png", "teams.png"} <= {path.name for path in (tmp_path / "report").iterdir()}
    assert "Cross-play: " in (tmp_path / "report/report.html").read_text()


def test_a_replay_has_each_speaker_s_view(run, tmp_path):
    for name in ("replay.json", "replay.html"):
        run_command("replay", "--seats", run, "random", "--out", tmp_path / name)
    record = read(tmp_path / "replay.json")
    first, second = (record["frames"][n]["decisions"] for n in range(2))
    assert first[1] is second[0] is None and f"Moves: {first[0]['reply']}." in second[1]["prompt"]
    assert sum(record["scores"]["reward"]) == 0 != record["scores"]["reward"][0]
    assert 'id="view-1"> second' in (tmp_path / "replay.html").read_text()


def test_an_export_has_a_peft_adapter_for_each_team_and_each_can_be_seated(run, tmp_path):
    run_command("export", run, "--out", tmp_path / "export", "--format", "peft", "--with-base")
    run_command("verify", tmp_path / "export")
    probes = read(tmp_path / "export/probes.json")["teams"]
    assert list(probes) == ["first", "second"] and probes["first"] != probes["second"]
    assert tribes_jax.evaluate(tmp_path / "export")["teams"] == read(run / "evaluation-0004.json")["teams"]
    quiet = {"teams": {"shared": True}, "eval": {"episodes": 0}, "league": {"size": 2}}
    second = tmp_path / "export/adapters/second"
    warm = tribes_jax.train(warm_start=second, out=tmp_path / "warm", updates=0, **quiet)
    assert np.array_equal(banks(warm), banks(run)[1:])
    pool, own = (
        dict(leaves(part)) for part in (open_run(warm).arrays()["league"]["banks"], open_run(warm).banks())
    )
    assert all(np.array_equal(pool[name][0], leaf) for name, leaf in own.items())
    with pytest.raises(InputError, match="separate adapters for the seats of the team policy"):
        tribes_jax.train(warm_start=run, out=tmp_path / "unclear", updates=0, **quiet)


def test_a_loaded_policy_replies_for_the_seat_that_is_named(run):
    policy = tribes_jax.load_policy(run)
    assert policy.reply("Moves: bet. Card: two", menu=["pass", "bet"], seat="second") in ("pass", "bet")
    assert policy.play(seat="first").reward == -policy.play(seat="second").reward != 0
    with pytest.raises(InputError, match="one of: first, second"):
        policy.reply("Card: two")


def test_seats_that_share_an_adapter_keep_their_own_baselines(tmp_path):
    run = train(tmp_path / "run", 1, teams={"shared": True}, loss={"turn_discount": 1}, eval={"episodes": 0})
    assert len(banks(run)) == 1 and {own["team"] for own in traces(run, 1)} == {"policy"}
    by_seat = [[own for own in traces(run, 1) if own["seat"] == seat] for seat in ("first", "second")]
    for first, second in zip(*by_seat, strict=True):
        assert first["turn_advantages"][0] == -second["advantage"] and first["member"] == second["member"]


@pytest.mark.parametrize("player", ["random", "base", "adapter:{run}@2", "endpoint:tiny"])
def test_one_seat_trains_against_any_other_player(run, tmp_path, player):
    with MockServer() as server:
        server.otherwise = said("bet")
        env = {"endpoint_url": server.url} if "endpoint" in player else {}
        own = train(tmp_path / "run", 1, env=env, teams={"seats": [f"First={player.format(run=run)}"]})
    assert {one["seat"] for one in traces(own, 1)} == {"second"} and len(banks(own)) == 1
    assert [path.name for path in (own / "adapters/step_1").iterdir() if path.is_dir()] == ["second"]
    assert "opponent" not in read(own / "evaluation-0001.json")
    if env:
        assert read(own / "usage.json")["calls"] == len(server.requests) > 16
        with pytest.raises(InputError, match="A stored config would call"):
            tribes_jax.evaluate(own)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--teams.seats frist=random", "seat 'frist'. The nearest is first; all are: first, second."),
        ("--teams.seats first=randm", "The nearest player is random"),
        ("--teams.seats first=random first=base", "fills first twice"),
        ("--teams.seats random", "trains no seat"),
        ("--teams.seats first=team:../x", "A team's name is"),
        ("--teams.seats first=adapter:nowhere", "nowhere does not exist"),
        ("--teams.seats first=endpoint", "needs --env.endpoint-model"),
        ("--teams.seats first=endpoint:m", "No endpoint is set"),
        ("--teams.seats first=random --league.size 2", "two trained seats"),
        ("--eval.opponent randm", "The nearest player is random"),
        ("--rollout.max-in-flight 1", "An episode has 2 chats"),
        ("--env.name babyai --eval.opponent random", "No teams compete"),
        ("--env.name diplomacy --agent.kind choose --league.size 2", "two trained seats"),
        (
            "--env.name diplomacy --agent.kind choose --env.powers all --eval.opponent base",
            "no scripted player",
        ),
        ("--env.name diplomacy --env.powers france prussia", "choose from all, austria"),
        ("--env.name diplomacy --env.powers all --env.opponents italy=hold", "that is the learner"),
    ],
)
def test_a_wrong_seat_or_team_is_one_error_before_the_base_is_loaded(
    flags, message, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("tribes_models.base.Base.load", None)
    words = flags.split() if "--env.name" in flags else [*FLAGS, *flags.split()]
    assert message in refusal(capsys, *words, "--out", tmp_path / "run")


@pytest.mark.parametrize(
    "flags", ["--teams.shared true", "--teams.seats first=team:second second=team:first", "--league.size 3"]
)
def test_a_resume_keeps_the_teams_and_the_size_of_the_pool(run, flags, capsys):
    assert "Cannot resume" in refusal(capsys, "--resume", run, "--updates", 5, *flags.split())


def test_scores_against_other_opponents_are_never_reused_or_compared(run, tmp_path, capsys):
    fork = tribes_jax.train(resume=run, out=tmp_path / "fork", updates=5, eval={"opponent": "self"})
    assert "agents at update 0" not in capsys.readouterr().out and "opponent" not in read(
        fork / "evaluation-0005.json"
    )
    flags = ["eval", "--checkpoint", str(run), "--all-snapshots", "--out", str(tmp_path / "scores")]
    assert main([*flags, "--teams.seats", "first=random"]) == 0
    assert main([*flags, "--teams.seats", "second=random"]) == 2
    assert "holds another evaluation" in capsys.readouterr().err


def test_a_resume_notices_that_an_opponent_has_changed(run, tmp_path, capsys):
    rival = shutil.copytree(run / "adapters/step_2", tmp_path / "rival")
    own = train(tmp_path / "run", 1, teams={"seats": [f"second={rival}"]})
    shutil.copytree(run / "adapters/step_4", rival, dirs_exist_ok=True)
    run_command("train", "--resume", own, "--updates", 2)
    assert f"changed: the contents of {rival}" in capsys.readouterr().out


def test_an_export_opens_without_the_adapter_that_it_trained_against(run, tmp_path):
    rival = shutil.copytree(run / "adapters/step_2", tmp_path / "rival")
    own = train(tmp_path / "run", 1, teams={"seats": [f"first={rival}"]})
    shutil.rmtree(rival)
    run_command("export", own, "--out", tmp_path / "export")
    assert "rival` as `first`" in (tmp_path / "export/README.md").read_text()
    assert tribes_jax.load_policy(tmp_path / "export").reply("Card: one", menu=["bet", "pass"]) in (
        "bet",
        "pass",
    )


@pytest.mark.slow
@pytest.mark.parametrize("config", ["examples/kuhn_poker.toml", "diplomacy-tiny-league"])
def test_the_doctor_and_the_plan_take_a_league(config):
    for command in ("doctor", "plan"):
        run_command(command, "--config", config, "--league.size", 2, "--league.share", 1)


@pytest.mark.slow
def test_powers_that_choose_resume_exactly_with_a_league_and_keep_their_own_adapters(tmp_path):
    env = {"powers": ["england", "russia"], "phases": 2, "opponents": ["hold"]}
    small = {"env": env, "rollout": {"worlds": 8}, "agent": {"row_lengths": 1}, "eval": {"episodes": 8}}
    small |= LEAGUE | {"league": {"size": 2, "every": 1, "share": 1}, "optim": {"decay_updates": 3}}
    run = tribes_jax.train("diplomacy-tiny-league", out=tmp_path / "run", updates=3, **small)
    assert state(tribes_jax.train(resume=f"{run}@1", out=tmp_path / "fork")) == state(run)
    # Each game trains one of the two powers, for two phases.
    assert all(8 * 2 * 3 <= own["decisions"] < 8 * 2 * 7 for own in metrics(run))
    assert read(run / "evaluation-0003.json")["opponent"] == "dumbbot"
    alone = {"env": {"powers": ["russia"]}, "league": {"size": 0}, "eval": {"episodes": 0}}
    warm = tribes_jax.train(warm_start=run, out=tmp_path / "warm", updates=0, **alone)
    assert np.array_equal(banks(warm), banks(run)[1:])
    with pytest.raises(InputError, match="no adapter for the seat italy"):
        tribes_jax.evaluate(run, env={"powers": ["italy", "russia"]})
