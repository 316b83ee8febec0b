"""The doctor passes a sound base, and each of its checks can fail."""

import shutil
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from tests.jobs.running import SMALL
from tests.runs.made_up import WRITER, edit_json
from tribes_jax import hardware, make
from tribes_jax.agents.choose.agent import chosen_log_probabilities
from tribes_jax.cli.main import main
from tribes_jax.config.presets import load_config
from tribes_jax.extras import install_command
from tribes_jax.jobs.doctor import _Doctor, examine
from tribes_jax.methods import tokenizer_checks as doctor_text
from tribes_jax.methods.checks import run_check
from tribes_models.base import Base, find_base
from tribes_models.hub import EMBEDDED_FOLDER

CHATML = "{% for m in messages %}MARK{{ m.role }}: {{ m.content }}{% endfor %}"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(EMBEDDED_FOLDER, tmp_path / "base")


def outcome(check, folder, *arguments):
    return run_check("", lambda: check(find_base(str(folder)), *arguments))


def doctor(tmp_path, **settings):
    patient = _Doctor(load_config(SMALL[1], settings), tmp_path)
    patient.check_base()
    return patient


@pytest.mark.slow
def test_the_embedded_base_passes_on_a_two_by_two_mesh(capsys, tmp_path, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    assert main(["doctor", *map(str, SMALL), "--mesh.model", "2", "--model.dtype", "bfloat16"]) == 0
    text = capsys.readouterr().out
    assert "on a 2 × 2 mesh" in text and text.endswith("10 passed, 0 failed, 1 skipped.\n")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_sampler_that_disagrees_with_the_trainer_fails_and_so_does_a_bank_that_stands_still(
    tmp_path, monkeypatch
):
    def drifting(log_probabilities, actions):
        return chosen_log_probabilities(jax.nn.log_softmax(1.5 * log_probabilities), actions)

    monkeypatch.setattr(
        "tribes_jax.rl.choose.rollout.chosen_log_probabilities", drifting
    )  # the sampler's alone
    patient = doctor(tmp_path, **{"model.dtype": "bfloat16", "optim.lr": 0})
    assert "but the limit is" in run_check("", patient.check_drift).detail
    assert "did not change" in run_check("", patient.check_update).detail


@pytest.mark.slow
def test_a_text_policy_passes():
    pytest.importorskip("peft")
    checks = list(examine(load_config(None, WRITER | {"lora.rank": 2, "model.dtype": "bfloat16"})))
    assert [check for check in checks if check.outcome == "FAIL"] == []
    assert {"chat tokens", "drift", "update", "PEFT"} <= {
        check.name for check in checks if check.outcome == "pass"
    }


@pytest.mark.slow
def test_small_learners_pass():
    config = load_config("babygrid-v0", {"learner.seeds": 4, "learner.conditions": ["B_encoder_first"]})
    assert [check[:2] for check in examine(config)] == [
        (name, "pass") for name in ("memory", "update", "save")
    ]


def test_a_chat_that_transformers_tokenises_otherwise_fails(tmp_path, monkeypatch):
    pytest.importorskip("peft")
    patient = _Doctor(load_config(None, WRITER), tmp_path)
    patient.check_base()
    assert run_check("", patient.checks()["chat tokens"][0]).outcome == "pass"
    monkeypatch.setattr("tribes_jax.runs.probes.template_source", lambda *_: "{{ messages[0].content }}")
    assert "differs from transformers'" in run_check("", patient.checks()["chat tokens"][0]).detail


def test_parity_passes_and_weights_that_were_rounded_fail_it(tmp_path, monkeypatch):
    pytest.importorskip("peft")
    patient = doctor(tmp_path)
    assert run_check("", patient.check_parity).outcome == "pass"
    model = patient.base.load("float32")
    rounded = jax.tree.map(lambda leaf: np.asarray(leaf).astype("bfloat16").astype("float32"), model)
    monkeypatch.setattr(Base, "load", lambda *_: rounded)
    assert "but the limit is" in run_check("", patient.check_parity).detail
    monkeypatch.setitem(sys.modules, "torch", None)
    assert install_command("torch") in run_check("", patient.check_parity).detail


def test_a_base_with_no_weights_fails_and_the_rest_says_why_it_was_skipped(folder, capsys):
    (folder / "model.safetensors").unlink()
    assert main(["doctor", "--model.base", str(folder)]) == 1
    _, memory, base, *rest, total = capsys.readouterr().out.splitlines()
    assert memory.startswith("pass") and base.startswith("FAIL") and "model.safetensors" in base
    assert all(line.startswith("skip") and "has to pass first" in line for line in rest)
    assert total == "1 passed, 1 failed, 9 skipped."


def test_a_run_that_cannot_fit_fails_before_its_base_is_fetched(monkeypatch):
    monkeypatch.setattr(hardware, "host_memory", lambda: 2**30)
    monkeypatch.delattr("tribes_models.hub._download")
    first, *rest = examine(load_config("tribes-0.8b"))
    assert first.outcome == "FAIL" and "does not fit" in first.detail
    assert {check.outcome for check in rest} == {"skip"}


def test_a_tokenizer_that_confuses_two_phrases_fails(folder):
    wording = make("tribes").wording()
    assert outcome(doctor_text.check_phrases, folder, wording, []).outcome == "pass"
    lowercase = SimpleNamespace(phrases=[("Note a.", "Note A.")], questions=[])
    edit_json(folder / "tokenizer.json", lambda own: own.update(normalizer={"type": "Lowercase"}))
    assert "the same tokens" in outcome(doctor_text.check_phrases, folder, lowercase, []).detail


def test_markers_pass_or_say_what_stands_in_for_them(folder):
    assert outcome(doctor_text.check_markers, folder).outcome == "pass"
    path = folder / "tokenizer.json"
    path.write_text(path.read_text(encoding="utf-8").replace("<|box_end|>", "<|other|>"), encoding="utf-8")
    check = outcome(doctor_text.check_markers, folder)
    assert check.outcome == "skip" and "no <|box_end|>" in check.detail


@pytest.mark.parametrize(
    ("template", "expected", "words"),
    [
        (CHATML.replace("MARK", "<|endoftext|>"), "pass", "<|endoftext|>"),
        (CHATML.replace("MARK", "<|start_header_id|>"), "FAIL", "no token"),
        ("{{ messages[-1].content }}", "FAIL", "loses"),
        ("{% for %}", "FAIL", "TemplateSyntaxError"),
    ],
)
def test_a_chat_template_is_rendered_and_held_against_the_tokenizer(folder, template, expected, words):
    pytest.importorskip("peft")
    (folder / "chat_template.jinja").write_text(template)
    check = outcome(doctor_text.check_chat_template, folder)
    assert check.outcome == expected and words in check.detail
