import dataclasses
from pathlib import Path

from tribes_jax.envs.tribes.settings import TribesSettings


def test_the_manual_lists_every_setting_with_its_default_and_range():
    manual = (Path(__file__).parents[3] / "docs" / "tribes.md").read_text(encoding="utf-8")
    for field in dataclasses.fields(TribesSettings):
        if field.name != "name":
            default, low, high = str(field.default).strip("()"), field.metadata["low"], field.metadata["high"]
            assert f"| `{field.name}` | {default} | {low:,} to {high:,} |" in manual


def test_there_is_a_stag_for_every_27_cells_and_at_least_one():
    assert [TribesSettings(size=size).stags for size in (2, 7, 8, 9, 32)] == [1, 1, 2, 3, 37]
