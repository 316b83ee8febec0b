"""The project as a stranger installs it: from a wheel or a git URL, with no torch, far from the checkout."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.manual.pages import CUT_DOWN, ROOT
from tribes_jax.config.presets import preset_files
from tribes_jax.config.schema import flag

pytestmark = pytest.mark.slow
ENV = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
SMALL_PRESETS = [name for name in preset_files() if not re.search(r"-[\d.]+b\b", name)]
FEW_LEARNERS = {"learner.seeds": 2, "updates": 1}


def call(*command, cwd, status=0):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=ENV, capture_output=True, text=True)
    assert done.returncode == status, done.stdout[-2000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


def install(folder, source):
    call(sys.executable, "-m", "venv", "venv", cwd=folder)
    call("venv/bin/pip", "install", "-c", ROOT / "constraints.txt", source, cwd=folder)
    assert "No module named 'torch'" in call("venv/bin/python", "-c", "import torch", cwd=folder, status=1)
    return folder / "venv/bin"


def use(programs, preset, folder):
    """The commands, and what each leaves."""
    tribes = programs / "tribes"
    flags = [
        part for name, value in CUT_DOWN.get(preset, FEW_LEARNERS).items() for part in (flag(name), value)
    ]
    call(tribes, "train", "--config", preset, *flags, "--out", "run", cwd=folder)
    call(tribes, "export", "run", "--out", "export", cwd=folder)
    call(tribes, "verify", "export", cwd=folder)
    call(tribes, "eval", "--checkpoint", "export", "--out", "scores.json", cwd=folder)
    call(tribes, "replay", "run", "--out", "replay.html", cwd=folder)
    call(tribes, "report", "run", "--out", "report", cwd=folder)
    scores, last = (
        json.loads(path.read_text()) for path in (folder / "scores.json", max(folder.glob("run/eval*")))
    )
    means = [{name: score["mean"] for name, score in own["metrics"].items()} for own in (scores, last)]
    assert means[0] == pytest.approx(means[1], abs=0.01)
    assert all("</html>" in (folder / name).read_text() for name in ("replay.html", "report/report.html"))


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)  # by way of the source archive
    return install(folder, next(folder.glob("*.whl")))


@pytest.mark.parametrize("preset", SMALL_PRESETS)
def test_a_wheel_serves_every_small_preset(from_wheel, preset, tmp_path):
    if preset == "kuhn-smol":  # its game comes with an extra, which the error names
        assert "[textarena]" in call(
            from_wheel / "tribes", "train", "--config", preset, cwd=tmp_path, status=2
        )
        wheel = next(from_wheel.parents[1].glob("*.whl"))
        call(from_wheel / "python", "-m", "pip", "install", f"{wheel}[textarena]", cwd=tmp_path)
    use(from_wheel, preset, tmp_path)


def test_a_wheel_is_typed_and_names_itself_for_a_missing_extra(from_wheel, tmp_path):
    assert len(list(from_wheel.parent.glob("lib/*/site-packages/tribes_*/py.typed"))) == 2
    said = call(from_wheel / "python", "-c", "import tribes_jax.interop", cwd=tmp_path, status=1)
    assert f"pip install '{next(from_wheel.parents[1].glob('*.whl'))}[interop]'" in said


def test_a_git_url_serves_too(tmp_path):
    programs = install(tmp_path, f"git+{ROOT.as_uri()}")
    use(programs, "tribes-tiny", tmp_path)
    assert f"pip install 'tribes-jax[torch] @ git+{ROOT.as_uri()}@" in call(
        programs / "tribes", "verify", "export", cwd=tmp_path
    )
