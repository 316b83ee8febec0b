import contextlib
import dataclasses
import pkgutil
import re

import pytest

import tribes_jax
from scripts import write_settings_table
from tribes_jax import InputError
from tribes_jax.cli.main import main
from tribes_jax.config.option_names import translations
from tribes_jax.config.presets import load_config
from tribes_jax.config.schema import flag
from tribes_jax.config.values import options


def test_every_flag_in_the_table_is_real(capsys):
    for world in ("tribes", "dataset"):
        with contextlib.suppress(SystemExit):
            main(["train", "--env.name", world, "--help", "all"])
    real = set(re.findall(r"^  (--[\w.-]+)", capsys.readouterr().out, re.MULTILINE)) | {"--help"}
    for row in translations():
        assert row.ours or row.note, row
        assert row.ours in ("", *real, *load_config().flat(), *options("dataset")), row
        assert set(re.findall(r"--[\w.-]*\w", row.note)) <= real, row


@pytest.mark.parametrize(
    ("library", "path"),
    [
        ("TRL's GRPOConfig", "trl:GRPOConfig"),
        ("TRL's ModelConfig", "trl:ModelConfig"),
        ("PEFT's LoraConfig", "peft:LoraConfig"),
    ],
)
def test_their_names_are_real(library, path):
    pytest.importorskip(path.partition(":")[0])
    names = {row.theirs for row in translations() if row.library == library}
    assert names and names <= {field.name for field in dataclasses.fields(pkgutil.resolve_name(path))}


def test_the_page_is_current():
    page = write_settings_table.NAMES_PAGE.read_text(encoding="utf-8")
    assert page == write_settings_table.names_page(), "run `python scripts/write_settings_table.py`"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--loss.gamma", "--loss.discount"),
        ("--gamma", "--loss.discount"),
        ("--learning_rate", "--optim.lr"),
        ("--num_generations", "--rollout.group-size"),
        ("--beta", "--loss.base-kl"),
        ("--loss.beta", "--loss.base-kl"),
        ("--ent-coef", "--loss.entropy"),
        ("--loss.type", "--loss.objective"),
        ("--lora.r", "--lora.rank"),
        ("--output_dir", "--out"),
        ("--learner.gamma", "--learner.discount"),
        ("--critic.learning-rate", "--critic.lr"),
        ("--optim.epsilon", "--optim.eps"),
        ("--optim.beta", "--optim.beta1"),
    ],
)
def test_a_flag_of_theirs_suggests_ours(typed, meant, capsys):
    assert main(["train", typed, "1"]) == 2
    assert f"Did you mean {meant}?" in capsys.readouterr().err


def test_every_name_is_ours_too_or_leads_to_its_row(capsys):
    first = {row.theirs: row for row in reversed(translations())}
    for name, row in first.items():
        if name != row.ours:
            assert main(["train", f"--{name}=1"]) == 2
            said = capsys.readouterr().err
            assert (flag(row.ours.lstrip("-")) if row.ours else "no counterpart") in said and row.note in said


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rate = 1e-6\nbeta = 0.04", "Did you mean 'optim.lr'?"),
        ("[loss]\ngamma = 0.99", "Did you mean 'loss.discount'?"),
        ("output_dir = 'a'", "Did you mean --out?"),
        ("[lora]\ndropout = 0.1", "lora_dropout in PEFT's LoraConfig has no counterpart"),
    ],
)
def test_in_a_settings_file(text, message, tmp_path):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(InputError, match=re.escape(message)):
        load_config(tmp_path / "mine.toml")


@pytest.mark.parametrize("keywords", [{"num_generations": 8}, {"rollout": {"num_generations": 8}}])
def test_in_the_python_api(keywords):
    with pytest.raises(InputError, match=r"Did you mean --rollout\.group-size"):
        tribes_jax.train(**keywords)
