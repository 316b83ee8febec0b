"""Level names."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tribes_jax.envs.babyai.levels import FAMILIES, NAMES, level_name
from tribes_jax.errors import InputError


@pytest.mark.parametrize("name", NAMES)
def test_a_name_works_in_any_spelling(name):
    prefix = "MiniGrid-" if name.startswith("Empty") else "BabyAI-"
    for text in (name, prefix + name, f"{name}-v1", f"{prefix}{name}-v0"):
        assert {level_name(spelling) for spelling in (text, text.lower(), f" {text.upper()}\n")} == {name}


def test_empty_alone_is_minigrids_default_size():
    assert level_name("empty") == level_name("MiniGrid-Empty-v0") == "Empty-8x8"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("GoToLocl", "Did you mean 'GoToLocal'"),
        ("", "Name one such as"),
        ("x" * 1_000_000, "Name one such as"),
        ("MiniGrid-Unlock-v0", "only Empty"),
        (3, "by name"),
    ],
    ids=range(5),
)
def test_a_wrong_name_is_refused_with_a_cure(text, words):
    with pytest.raises(InputError, match=words):
        level_name(text)


def test_the_families_are_28_levels():
    assert len(set(FAMILIES) & set(NAMES)) == len(FAMILIES) == 28


def test_names_and_tasks_are_read_without_jax():
    code = "import sys, tribes_jax.envs.babyai.levels, tribes_jax.envs.babyai.tasks as t; t.tasks(); "
    subprocess.run([sys.executable, "-c", code + "assert 'jax' not in sys.modules"], check=True)


def test_the_manual_lists_every_level():
    manual = (Path(__file__).parents[3] / "docs" / "babyai-engine.md").read_text(encoding="utf-8")
    assert set(NAMES) <= set(re.findall(r"[\w-]+", manual))
