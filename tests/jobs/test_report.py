import csv
import json
import shutil

import pytest
from PIL import Image

from tests.jobs.running import ROOT, contents
from tests.jobs.written import edit, write_run
from tribes_jax.analysis.report import plots, social
from tribes_jax.cli.main import main
from tribes_jax.config.presets import load_config
from tribes_jax.files import write_json
from tribes_jax.jobs.report import job
from tribes_jax.jobs.sweep.folder import MEMBERS

FIXTURE = ROOT / "tests/fixtures/v1/run"


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    """Report in the test's folder, without the pictures, which take most of the time."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(job, "draw", lambda section: {})

    def run(*words, status=0):
        capsys.readouterr()
        assert main(["report", "--out", "out", "--no-scripted", *words]) == status
        said = capsys.readouterr()
        assert len(said.err.splitlines()) == (status == 2)
        return said.out + said.err

    return run


def rows(name, *columns, folder=None, **where):
    with open(f"{folder or 'out'}/{name}.csv", encoding="utf-8", newline="") as file:  # noqa: PTH123
        found = [row for row in csv.DictReader(file) if where.items() <= row.items()]

    def value(text):
        try:
            return round(float(text), 6)
        except ValueError:
            return text

    return [tuple(value(row[column]) for column in columns) for row in found]


def write_group(folder, name, finals, settings=None, **more):
    for seed, final in enumerate(finals):
        write_run(folder / f"{name}{seed}", final, {"seed": seed} | (settings or {}), **more)


def test_seeds_form_groups_that_are_compared(report, tmp_path):
    write_group(tmp_path / "runs", "slow", [0.2, 0.3, 0.7], {"optim.lr": 0.001})
    write_group(tmp_path / "runs", "fast", [0.0, 0.6, 0.8, 1.0], {"optim.lr": 0.01})
    write_run(tmp_path / "runs/fast9", 0.7, {"seed": 9, "optim.lr": 0.01, "checkpoint.every": 1})
    said = report("runs", "runs/slow0")
    assert rows("groups", "group", "seeds", "iqm", update="4", metric="lifetime") == [
        ("optim.lr=0.01", 5, 0.7),
        ("optim.lr=0.001", 3, 0.4),
    ]
    slow = rows("groups", "update", "iqm", "low", "high", group="optim.lr=0.001", metric="faction_2/lifetime")
    assert slow == [(0, 0.02, 0.02, 0.02), (2, 0.22, 0.12, 0.37), (4, 0.42, 0.22, 0.72)]
    assert rows("comparisons", "group_a", "difference", "improvement") == [
        ("optim.lr=0.01", 0.3, round(10.5 / 15, 6))
    ]
    assert rows("training", "update", "lifetime", run="runs/slow0") == [
        (1, 0.05),
        (2, 0.1),
        (3, 0.15),
        (4, 0.2),
    ]
    assert "3 to 5 seeds are few" in said and "Left out" not in said


def test_one_seed_has_no_interval_and_a_copy_is_not_another_seed(report, tmp_path):
    shutil.copytree(write_run(tmp_path / "a"), tmp_path / "copy")
    said = report("a", "copy")
    assert rows("groups", "seeds", "low", "high", update="4", metric="lifetime") == [(1, "", "")]
    assert "One seed gives no interval" in said and "same settings and seed as a: copy" in said


def test_settings_that_cannot_shape_learning_part_runs_only_with_the_same_seed(report, tmp_path):
    for size in (8, 16):
        write_group(tmp_path / "runs", f"m{size}-", [0.5, 0.5], {"optim.microbatch": size})
    report("runs")
    assert set(rows("runs", "group")) == {("optim.microbatch=8",), ("optim.microbatch=16",)}


def test_unfinished_runs(report, tmp_path):
    write_group(tmp_path / "runs", "a", [0.4, 0.8])
    write_run(tmp_path / "runs/a2", 0.1, {"seed": 2}, reached=3)
    write_group(tmp_path / "runs", "b", [0.8, 1.0], {"optim.lr": 0.01}, reached=3)
    write_run(tmp_path / "runs/b2", 0.1, {"seed": 2, "optim.lr": 0.01}, reached=0)
    with (tmp_path / "runs/b0/metrics.jsonl").open("a") as file:
        file.write('{"update": 4, "lifet')
    before = contents(tmp_path / "runs")
    said = report("runs")
    assert contents(tmp_path / "runs") == before
    assert rows("runs", "run", counted="false") == [("runs/a2",), ("runs/b2",)]
    assert rows("groups", "seeds", "iqm", finished="true", update="4", metric="lifetime") == [(2, 0.6)]
    assert rows("comparisons", "update_a", "update_b", "difference") == [(2, 2, -0.15)]
    assert "runs/a2 (3 of 4)" in said and "at update 2, unfinished" in said


def test_a_run_is_cut_at_any_update_and_lengths_are_told_apart(report, tmp_path):
    write_run(tmp_path / "long", 0.8, {"updates": 8})
    write_run(tmp_path / "short", 0.6, {"seed": 1})
    assert "different numbers of updates" in report("long", "short")
    assert rows("comparisons", "group_a", "update_a", "update_b") == [("updates=8", 8, 4)]
    report("long@4", "short")  # the two had other learning rates by then
    assert len(rows("comparisons", "group_a")) == 1
    write_run(tmp_path / "stopped", 0.6, {"seed": 1, "optim.decay_updates": 8})
    report("long@4", "stopped")
    assert rows("groups", "seeds", "iqm", metric="lifetime")[-1] == (2, 0.5)
    assert not (tmp_path / "out/comparisons.csv").exists()
    report("long@5")
    assert rows("runs", "update", "finished", "evaluated_at") == [(5, "true", 4)]


def test_worlds_are_never_compared_but_weights_on_returns_are(report, tmp_path):
    write_run(tmp_path / "runs/a")
    write_run(tmp_path / "runs/b", 0.4, {"env.individual_weights": [1, 1, 1, 1]})
    write_run(tmp_path / "runs/c", 0.9, {"env.size": 6})
    assert "2 different worlds" in report("runs")
    assert rows("comparisons", "world", "group_b") == [
        ("Tribes, env.size=5", "env.individual_weights=1.0 1.0 1.0 1.0")
    ]


def test_changes_on_the_way_make_another_group(report, tmp_path):
    write_run(tmp_path / "plain")
    resumed = [{"update": 3, "changed": {"optim.lr": [0.1, 0.003]}}]
    write_run(tmp_path / "changed", settings={"seed": 1}, resumes=resumed)
    write_run(tmp_path / "redone", settings={"seed": 2}, resumes=[*resumed, {"update": 0, "changed": {}}])
    report("plain", "changed", "redone", "changed@2")
    assert dict(rows("runs", "run", "setting/earlier")) == {
        "plain": "none",
        "redone": "none",
        "changed": "optim.lr 0.1 to update 3",
        "changed@2": "none",
    }
    assert rows("runs", "setting/optim.lr", run="changed@2") == [(0.1,)]


def test_scores_under_earlier_rules_are_left_out(report, tmp_path):
    run = write_run(tmp_path / "a", resumes=[{"update": 2, "changed": {"env.size": [7, 5]}}])
    for name in ("evaluation-0000.json", "evaluation-0002.json"):
        edit(run / name, env={"size": 7})
    report("a")
    assert (rows("held-out", "update"), rows("training", "update")) == ([(4,)], [(3,), (4,)])


def test_the_headline_follows_the_world(report, tmp_path):
    write_run(tmp_path / "a", score="progress")
    write_run(tmp_path / "off", settings={"eval.episodes": 0, "seed": 1}, score="progress")
    assert "held-out progress" in report("a")
    report("a", "--metric", " Other")
    assert rows("runs", "metric", "mean") == [("other", -0.5)]
    assert "No held-out score, so in no comparison: off" in report("off")
    assert rows("runs", "metric", "mean") == [("progress", "")]


def test_a_sweep_names_its_variants_and_its_missing_members(report, tmp_path):
    variants = {"calm": {"loss.entropy": 0, "loss.clip": 0.1}, "wild": {"loss.entropy": 1}}
    members = {"later": {"variant": "calm"}}
    for variant, settings in variants.items():
        for rate in (0.1, 0.2):
            write_run(tmp_path / f"s/{variant}{rate}", rate, settings | {"optim.lr": rate})
            members[f"{variant}{rate}"] = {"variant": variant}
    write_json(tmp_path / "s" / MEMBERS, {"format_version": 1, "members": members})
    assert "have not started, or failed to: later" in report("s@2")
    assert rows("runs", "group", "setting/loss.clip", run="s/calm0.2@2") == [("calm, optim.lr=0.2", 0.1)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nothing"], "Cannot read nothing"),
        ([""], "A RUN is empty"),
        (["a/checkpoints"], "is not a run and holds none"),
        (["a@5"], "ends at update 4"),
        (["a", "--metric", "liftime"], "Did you mean lifetime?"),
        (["a", "--out", "a/config.json"], "is a file"),
        (["a", "--out", "mine"], "could overwrite mine/runs.csv"),
        (["fresh"], "no update or evaluation yet"),
        (["damaged"], "is not an evaluation"),
        (["later"], "Upgrade tribes-jax"),
    ],
)
def test_bad_input_changes_nothing(words, message, report, tmp_path):
    write_run(tmp_path / "a")
    write_run(tmp_path / "fresh", settings={"eval.episodes": 0}, reached=0)
    edit(write_run(tmp_path / "damaged") / "evaluation-0002.json", metrics=3)
    edit(write_run(tmp_path / "later") / "evaluation-0002.json", format_version=99)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/runs.csv").write_text("my own")
    before = contents(tmp_path)
    assert message in report(*words, status=2)
    assert contents(tmp_path) == before and not (tmp_path / "out").exists()


def test_a_report_removes_only_its_own_files(report, tmp_path):
    write_run(tmp_path / "a")
    report("a")
    (tmp_path / "out/notes.txt").write_text("my own")
    edit(tmp_path / "out/report.json", report_files=[*(path.name for path in tmp_path.glob("out/*")), "../a"])
    report("a")
    assert (tmp_path / "out/notes.txt").exists() and (tmp_path / "a/config.json").exists()


def test_a_stored_run_against_the_scripted_players(tmp_path, capsys):
    assert main(["report", str(FIXTURE), "--metric", "reward", "--out", str(tmp_path)]) == 0
    assert capsys.readouterr().out.startswith("Devices: ")
    stored = json.loads((FIXTURE / "evaluation-0002.json").read_text())["metrics"]["reward"]["mean"]
    assert rows("runs", "mean", folder=tmp_path) == [(round(stored, 6),)]
    # Waiting for the run's 4 ticks earns 0.1 and loses a sixth in each.
    idle = rows("scripted", "episodes", "mean", folder=tmp_path, player="idle", metric="reward")
    assert idle == [(4, pytest.approx(4 * (0.1 - 1 / 6), abs=1e-5))]
    for name in ("curve", "teams", "training"):
        assert Image.open(tmp_path / f"{name}.png").width == 1620


def test_the_page_in_a_browser_with_awkward_names(tmp_path, monkeypatch):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on PATH")
    monkeypatch.chdir(tmp_path)
    name, base = "=1+1<b id=x>", r"<i id=x>$\nope{$"
    write_group(tmp_path, "a", [0.4, 0.6])
    write_run(tmp_path / name, 0.3, {"model.base": base, "model.random_weights": True})
    assert main(["report", "a0", "a1", name, "--out", "out", "--no-scripted"]) == 0
    assert rows("runs", "run", random_weights="true") == [(f"'{name}",)]
    flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
    ]
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=browser, args=flags).new_page(
            viewport={"width": 400, "height": 800}, offline=True
        )
        page.goto((tmp_path / "out/report.html").as_uri())
        text = page.inner_text("body")
        assert name in text and base in text and not page.locator("#x").count()
        assert "0.500\t0.400 to 0.600" in page.inner_text("table.scores")
        pictures = page.evaluate("[...document.images].map(image => [image.naturalWidth, image.alt])")
        assert len(pictures) == 4 and all(width and "[random weights]" in alt for width, alt in pictures)
        links = page.evaluate("[...document.links].map(link => link.getAttribute('href'))")
        assert all((tmp_path / "out" / link).is_file() for link in links)
        assert page.evaluate("document.documentElement.scrollWidth") <= 400


def write_talking_run(folder, seed=0):
    """Faction n hunts in (n + 1) tenths of its decisions, and says A in three quarters."""
    write_run(folder, settings={"seed": seed})
    for path in folder.glob("evaluation-*.json"):
        teams = json.loads(path.read_text())["teams"]
        for number, own in enumerate(teams.values()):
            acts = {"wait": 6 - number, "eat red": 1, "eat blue": 2, "hunt": number + 1}
            own["answers"] = {"act": acts, "say": {"silence": 1, "say A": 3}}
            own["dictionary"] = {"say": {"silence": {"red": 1, "blue": 0}, "say A": {"red": 1, "blue": 2}}}
        edit(path, teams=teams)


def test_what_each_faction_does_and_says_is_drawn_and_the_weight_explained(report, tmp_path, monkeypatch):
    def draw(section):
        figures.update(actions=social.actions(section), dictionary=social.dictionary(section))
        return plots.render((figures | {"teams": plots._teams(section)}).items)

    figures = {}
    monkeypatch.setattr(job, "draw", draw)
    write_talking_run(tmp_path / "a")
    said = report("a")
    columns = (f"faction_2/{name}_share" for name in ("eating", "hunting", "giving", "speaking"))
    assert rows("held-out", *columns, update="4") == [(0.3, 0.3, 0, 0.75)]
    hunting = [axes.lines[-1].get_ydata()[-1] for axes in figures["actions"].axes[4:8]]
    assert hunting == pytest.approx([0.1, 0.2, 0.3, 0.4])
    bars = [(bar.get_x(), bar.get_width()) for bar in figures["dictionary"].axes[0].patches]
    assert bars == [(0, 0.25), (0, 0.25), (0.25, 0), (0.25, 0.5)]
    page = (tmp_path / "out/report.html").read_text()
    assert all(f'href="{name}.png"' in page for name in figures) and "(1 − w) × its faction" in page
    assert "interquartile" not in (page + said).lower() and "Shared noise" not in page

    write_talking_run(tmp_path / "b", seed=1)
    assert "interquartile mean" in report("a", "b") and len(figures["dictionary"].axes) == 8


def test_the_weights_line_says_in_which_runs_it_does_not_hold(report, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "draw", lambda section: plots.render({"teams": plots._teams(section)}.items))
    write_run(tmp_path / "a")
    write_run(tmp_path / "b", settings={"rollout.shared_noise": 1})
    report("a", "b")
    assert "mean return. In 1 of the runs: Shared noise credits" in (tmp_path / "out/report.html").read_text()


def test_a_world_with_no_weight_still_has_its_objective_stated(report, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "draw", lambda section: plots.render({"teams": plots._teams(section)}.items))
    config = load_config(None, {"env.name": "babyai", "rollout.shared_noise": 1, "updates": 2})
    write_run(tmp_path / "a", score="success", config=config)
    report("a")
    page = (tmp_path / "out/report.html").read_text()
    assert "Shared noise credits" in page and "(1 − w)" not in page
