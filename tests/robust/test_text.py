"""Users' and models' text stays text: a page, a card or a table has the same structure whatever it says."""

import ast
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.jobs.written import write_run
from tests.robust.awkward import ALL, CONTROL, TEXTS, as_name, blocks, elements, pasted, sheet
from tests.runs.made_up import WRITER
from tests.runs.traces import trace
from tribes_jax.analysis.study_plots import render
from tribes_jax.cli.main import main
from tribes_jax.config.presets import load_config
from tribes_jax.envs.diplomacy.viewer import DiplomacyViewer
from tribes_jax.envs.viewer import Viewer
from tribes_jax.files import write_json
from tribes_jax.jobs.replay import encode
from tribes_jax.jobs.report import job as report
from tribes_jax.jobs.study import to_csv
from tribes_jax.jobs.sweep import job as sweep
from tribes_jax.recipes.tribes.studies import plots as study_plots
from tribes_jax.runs import folder as layout
from tribes_jax.runs.folder import append_metrics
from tribes_jax.runs.model_card import model_card
from tribes_jax.runs.records import write_records
from tribes_jax.runs.tensor_files import Origin
from tribes_jax.terminal import aligned, say, shell_path
from tribes_models.base import find_base


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_terminal_obeys_nothing_and_a_table_keeps_its_lines(capsys):
    say(ALL)
    assert not CONTROL.search(said := capsys.readouterr().out) and "\\x1b[2J" in said and "学習" in said
    assert len("\n".join(aligned([text] for text in (ALL, *TEXTS))).splitlines()) == 1 + len(TEXTS)


@pytest.mark.parametrize("name", list(map(as_name, TEXTS)), ids=ascii)
def test_a_printed_path_is_the_same_path_to_a_shell_and_to_us(name):
    (word,) = pasted(shell_path(name))
    assert layout.split_name(word)[0] == Path(name) and not word.startswith("-")


@pytest.mark.parametrize("name", ["-a b $c", "it's\n\x1b[2J caf\udce9"], ids=ascii)
def test_a_sweeps_last_line_can_be_pasted(name, monkeypatch, capsys):
    monkeypatch.setattr(sweep, "in_own_process", lambda check, members, *_, if_killed: (members, {}))
    write_run(Path(name, "seed=0"), config=load_config(None, {"updates": 1}))
    assert main(["sweep", "--seeds", "0", "--updates", "1", f"--out={name}"]) == 0
    said = capsys.readouterr().out
    _, *words = pasted(said.rpartition("Compare them with:")[2])
    monkeypatch.setattr(report, "draw", lambda section: {})
    assert main([*words, "--no-scripted"]) == 0 and Path(name, "report/report.html").exists()
    assert not CONTROL.search(said + capsys.readouterr().out)


def reported(folder, text):
    """Of two runs and a fork, with `text` in their names, their variants, their base and their score."""
    members = {f"{as_name(text)}{number}": {"variant": f"{text}{number}"} for number in range(3)}
    for number, name in enumerate(members):
        parent = {"run": str(Path(folder, next(iter(members))).resolve()), "update": 2, "changed": {}}
        settings = {"optim.lr": number / 100 + 0.01, "model.base": f"bases/{re.sub(CONTROL, '', text)!r}"}
        run = write_run(Path(folder, name), 0.5, settings, score=text, forked_from=parent if number else None)
        write_records(run, 1, [episode(text)], {}, episodes=False)
    write_json(Path(folder, "members.json"), {"format_version": 1, "members": members})
    assert main(["report", folder, "--out", f"{folder}/report", "--no-scripted"]) == 0
    return Path(folder, "report")


def test_a_report(monkeypatch, capsys):
    monkeypatch.setattr(report, "draw", lambda section: {})
    plain = reported("plain", "a")
    for number, text in enumerate(TEXTS):
        out = reported(str(number), text)
        assert elements((out / "report.html").read_bytes()) == elements((plain / "report.html").read_bytes())
        for path in plain.glob("*.csv"):
            assert list(map(len, sheet(out / path.name))) == list(map(len, sheet(path))), (text, path)
    assert not CONTROL.search(capsys.readouterr().out)


def test_a_reports_pictures():
    text = "".join(TEXTS[-6:] + TEXTS[:3])
    assert {"curve.png", "scores.png", "forks.png"} <= {
        path.name for path in reported("runs", text).iterdir()
    }


def test_a_score_that_is_named_like_a_column_replaces_none(monkeypatch):
    monkeypatch.setattr(report, "draw", lambda section: {})
    names = ("world", "group", "run", "seed")
    run = write_run(Path("a"), reached=1)
    append_metrics(run / layout.METRICS, {"update": 2} | dict.fromkeys(names, 0.5))
    assert main(["report", "a", "--out", "out", "--no-scripted"]) == 0
    last = sheet(Path("out/training.csv"))[-1]
    assert [last[name] for name in names] == ["Tribes", "trained agents", "a", "0"]
    assert {last[f"metric/{name}"] for name in names} == {"0.5"}


def episode(text):
    found = trace(0.0, [text, text], task=text)
    outcome = found.transcript.outcome._replace(rewards={text: 0.0}, metrics={text: 0.5})
    return found._replace(transcript=replace(found.transcript, outcome=outcome))


def test_a_text_policys_records():
    for number, text in enumerate(["a", *TEXTS, ALL, "\ud83d"]):
        (folder := Path(str(number))).mkdir()
        for update in (1, 2, 3, 2):
            write_records(folder, update, [episode(text)], {text: -1.5})
        page = (folder / "rollouts/step_2/best.md").read_text("utf-8")
        assert blocks(page) == blocks(Path("0/rollouts/step_2/best.md").read_text("utf-8")), text
        assert (
            json.loads((folder / "rollouts/step_2/traces.jsonl").read_bytes())["messages"][2]["content"]
            == text
        )
        metrics, behaviour = (sheet(folder / name) for name in layout.TABLES)
        assert [list(row.values()) for row in metrics] == [[step, "-1.5", "1"] for step in "12"]
        assert list(map(len, behaviour)) == list(map(len, sheet(Path("0", layout.BEHAVIOUR))))


def card(text, form, settings=WRITER, *, with_base=False):
    base = {"id": text, "revision": text, "weight_digest": text, "random_weights": False}
    software = {"git": {"commit": text, "dirty": False}, "packages": {"tribes-jax": text}}
    provenance = {"base": base, "world": {"name": text, "version": text}} | software
    origin = Origin(find_base("tiny").shape, (text,), 1, load_config(None, settings).to_json(), provenance)
    evaluation = {"episodes": 2, "metrics": {text: {"mean": 0.5, "low": None, "high": None}}}
    verification = {"format": form, "tensors": 1, "parameters": 1}
    return model_card(origin, verification, {"evaluation.json": evaluation}, with_base or None)


def fenced(markdown):
    return [token.content for token in MarkdownIt().parse(markdown) if token.type == "fence"]


@pytest.mark.parametrize("form", ["native", "peft", "vllm"])
@pytest.mark.parametrize("settings", [WRITER, {}], ids=["write", "choose"])
def test_a_model_card(form, settings):
    def body(text):
        front, _, rest = card(text, form, settings).removeprefix("---\n").partition("\n---\n")
        assert json.loads(front.partition("\nbase_model: ")[2]) == text
        return rest

    for text in [*TEXTS, ALL]:
        assert blocks(body(text)) == blocks(body("a")), text
        if form == "peft":
            load = ast.parse(fenced(body(text))[-1]).body[2].value
            assert load.args[0].value == load.keywords[0].value.value == text
        elif form == "vllm" and not CONTROL.search(text):
            words = pasted(fenced(body(text))[-1])
            assert words[:5] == ["vllm", "serve", text, "--revision", text]
            assert words[-1] == f"{text}=adapters/{text}"


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ({"lora.rank": 1}, "--max-lora-rank 8"),
        ({"lora.rank": 32}, "--max-lora-rank 32"),
        ({"lora.rank": 33}, "--max-lora-rank 64"),
        ({"lora.rank": 512}, "--max-lora-rank 512"),
        ({"lora.rank": 8, "lora.targets": "lm_head"}, "--max-lora-rank 8 --enable-lora-embedding-modules"),
    ],
)
def test_the_cards_command_lets_vllm_take_the_whole_adapter(settings, flags):
    words = pasted(fenced(card("policy", "vllm", WRITER | settings, with_base=True))[-1])
    assert " ".join(words) == f"vllm serve base --enable-lora {flags} --lora-modules policy=adapters/policy"


def text_record(text):
    frames = [
        {"world": {"text": text}, "decisions": [own]} for own in ({"prompt": text, "reply": text}, None)
    ]
    about = {"generator": "", "env": {"name": text}, "seed": 0, "episode": 0, "random_weights": False}
    teams = [{"name": text, "source": text}]
    return about | {"teams": teams, "scores": {text: [0.5]}, "legend": text, "frames": frames}


def test_a_replay_of_text():
    plain = elements(encode(text_record("a"), Viewer(), ".html"))
    for text in [*TEXTS, ALL, "\ud83d"]:
        page, gif, stored = (encode(text_record(text), Viewer(), suffix) for suffix in Viewer.suffixes)
        assert elements(page) == plain and gif.startswith(b"GIF") and json.loads(stored) == text_record(text)


def test_a_page_of_diplomacy():
    def page(text):
        press = {"messages": [{"message": text}], "diary": [{"message": text}], "refused": [{"order": text}]}
        record = {"id": text, "phases": [{"name": "S1901M"} | press]}
        page = DiplomacyViewer().page(record).encode(errors="replace")
        assert json.loads(re.search(b"const record = (.*);\n", page)[1]) == record
        return elements(page)

    assert all(page(text) == page("a") for text in [*TEXTS, ALL, "\ud83d"])


def test_a_studys_table_and_picture():
    lifetime = {"mean": -0.5, "low": None, "high": None}
    pairs = [{"player": a, "partner": b, "lifetime": lifetime} for a in TEXTS for b in TEXTS]
    Path("a.csv").write_bytes(to_csv(pairs))
    assert len({row["player"] for row in sheet(Path("a.csv"))}) == len(TEXTS)
    assert render(study_plots.draw_cross_play, {"pairs": pairs}, ALL).startswith(b"\x89PNG")
