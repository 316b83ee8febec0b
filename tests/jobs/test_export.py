import errno
import hashlib
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.runs.made_up import edit_json, flip_bit, make_run, quick_export, read, same
from tribes_jax.cli.main import main
from tribes_jax.config.presets import load_config
from tribes_jax.runs import export as writing
from tribes_jax.runs.weights import read_banks
from tribes_models.base import PUBLISHED_SHAPES, Base, find_base
from tribes_models.hf_config import shape_from_config, transformers_config
from tribes_models.hub import EMBEDDED_FOLDER


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "run"
    make_run(folder)
    return folder


def export(source, out, *flags):
    return main(["export", str(source), "--out", str(out), "--no-probes", *map(str, flags)])


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def test_a_native_export_has_the_files_of_the_contract_and_lists_them_truly(run, tmp_path):
    assert export(run, tmp_path / "new" / "out") == 0
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["out"]
    files = contents(out := tmp_path / "new" / "out")
    assert {"adapters.safetensors", "config.json", "export-verification.json", "README.md"} <= files.keys()
    del files["upload-manifest.json"]
    assert read(out / "upload-manifest.json")["files"] == {
        name: {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()} for name, data in files.items()
    }
    assert all(
        read(path)["format_version"] == (4 if path.stem == "config" else 1) for path in out.glob("*.json")
    )
    assert load_config(out / "config.json") == load_config(run / "config.json")
    card = (out / "README.md").read_text()
    assert "--with-base" in card and "## Limits" in card and "Random weights" not in card
    assert read(run / "provenance.json")["base"]["weight_digest"] in card


def test_exporting_twice_or_by_way_of_another_format_gives_the_same_bytes(run, tmp_path):
    direct = quick_export(run, tmp_path / "direct")
    vllm = quick_export(run, tmp_path / "vllm", "vllm")
    assert contents(quick_export(vllm, tmp_path / "back")) == contents(direct)


def test_the_real_shape_has_the_exact_counts_and_is_marked_as_random(tmp_path, monkeypatch, capsys):
    settings = {"model.base": "Qwen/Qwen3.5-0.8B-Base", "model.random_weights": True, "lora.rank": 8}
    make_run(tmp_path / "run", settings)
    monkeypatch.delattr(Base, "load")
    assert export(tmp_path / "run", tmp_path / "out") == 0
    tensors = load_file(tmp_path / "out/adapters.safetensors")
    assert (len(tensors), sum(tensor.size for tensor in tensors.values())) == (1504, 23_744_512)
    record = read(tmp_path / "out/export-verification.json")
    assert (record["tensors"], record["parameters"], record["random_weights"]) == (1504, 23_744_512, True)
    assert "[random weights]" in capsys.readouterr().out
    card = (tmp_path / "out/README.md").read_text()
    assert "**Random weights.**" in card and "base_model:" not in card


@pytest.mark.parametrize("shape", [*PUBLISHED_SHAPES.values(), find_base("tiny").shape])
def test_a_random_base_is_given_a_config_of_its_own_shape(shape):
    assert shape_from_config(transformers_config(shape)) == shape


def test_the_base_goes_along_with_its_licence(run, tmp_path):
    assert export(run, tmp_path / "out", "--format", "PEFT", "--with-base") == 0
    assert sorted(path.name for path in (tmp_path / "out/adapters").iterdir()) == [
        f"faction_{n}" for n in range(4)
    ]
    assert find_base(str(tmp_path / "out/base")).digest() == find_base("tiny").digest()
    assert "Apache License" in (tmp_path / "out/base/LICENSE").read_text()


def test_the_card_has_the_scores_of_the_exported_update(run, tmp_path):
    run = shutil.copytree(run, tmp_path / "run")
    for update, mean in ((0, 0.111), (3, 0.456)):
        score = f'{{"mean": {mean}, "low": null, "high": null}}'
        (run / f"evaluation-000{update}.json").write_text(
            f'{{"episodes": 1, "metrics": {{"lifetime": {score}}}}}'
        )
    card = (quick_export(run, tmp_path / "out") / "README.md").read_text()
    assert "| `lifetime` | 0.456 |" in card and "0.111" not in card


def test_nothing_is_overwritten_and_an_empty_folder_serves(run, tmp_path, capsys):
    (tmp_path / "full").mkdir()
    (tmp_path / "full/notes").write_text("mine")
    for out in ("full", "full/notes", "full/notes/below"):
        assert export(run, tmp_path / out) == 2
        assert "--out" in capsys.readouterr().err
    assert contents(tmp_path) == {"full/notes": b"mine"}
    (tmp_path / "empty").mkdir()
    assert export(run, tmp_path / "empty") == 0


def test_two_exports_cannot_share_a_folder(run, tmp_path, capsys):
    with writing.staged(tmp_path / "out") as stage:
        (stage / "first").touch()
        assert export(run, tmp_path / "out") == 2
    assert "Another export" in capsys.readouterr().err
    assert list(contents(tmp_path)) == ["out/first"]


def test_what_a_killed_export_left_is_cleared_away(run, tmp_path):
    (tmp_path / ".out.partial").mkdir()
    (tmp_path / ".out.partial/half").touch()
    assert export(run, tmp_path / "out") == 0
    assert not [name for name in contents(tmp_path) if "half" in name]


@pytest.mark.parametrize("files", [0, 7, 16])
def test_a_full_disk_leaves_nothing(run, tmp_path, monkeypatch, capsys, files):
    room = iter(range(files))

    def sync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", sync)
    assert export(run, tmp_path / "out", "--format", "peft") == 1
    assert "No space left" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_tensor_that_is_read_back_wrong_stops_the_export(run, tmp_path, monkeypatch, capsys):
    write, name = writing.write_tensors, "faction_2.head.query.bias"
    monkeypatch.setattr(
        writing,
        "write_tensors",
        lambda path, tensors, origin: write(path, tensors | {name: -tensors[name]}, origin),
    )
    assert export(run, tmp_path / "out") == 1
    assert name in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_values_that_are_not_finite_stop_the_export(tmp_path, capsys):
    make_run(tmp_path / "run", spoil=lambda banks: np.put(banks["lora"]["mlp.up_proj"]["b"], 5, np.inf))
    assert export(tmp_path / "run", tmp_path / "out") == 2
    assert "not finite in lora/mlp.up_proj/b" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_run_of_another_version_of_the_world_is_refused(run, tmp_path, capsys):
    run = shutil.copytree(run, tmp_path / "run")
    edit_json(run / "provenance.json", lambda own: own["world"].update(version=0))
    assert export(run, tmp_path / "out") == 2
    assert "version 0" in capsys.readouterr().err


def test_a_base_that_moved_is_found_by_flag_and_other_weights_are_refused(tmp_path, capsys):
    base = shutil.copytree(EMBEDDED_FOLDER, tmp_path / "a `base` | here")
    banks = make_run(tmp_path / "run", {"model.base": str(base)})
    base = base.rename(tmp_path / "moved")
    assert export(tmp_path / "run", tmp_path / "out", "--with-base") == 2
    assert "--base" in capsys.readouterr().err
    assert export(tmp_path / "run", tmp_path / "out", "--with-base", "--base", base) == 0
    assert same(read_banks(tmp_path / "out").banks, banks)
    card = (tmp_path / "out/README.md").read_text()
    assert "a `base` \\| here ``" in card and "no licence file" in card
    flip_bit(base / "model.safetensors")
    assert export(tmp_path / "run", tmp_path / "other", "--with-base", "--base", base) == 2
    assert "not those that the adapters were trained on" in capsys.readouterr().err
