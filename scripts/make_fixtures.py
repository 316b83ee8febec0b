"""Write the small run and its export that later versions must open: `python scripts/make_fixtures.py`.

They go to tests/fixtures/v<N>/, where N is the run folder's format version. Once a version is
released, its fixtures must never be made again.
"""

import contextlib
import shutil
import sys
from pathlib import Path

from tribes_jax.cli.main import main
from tribes_jax.runs.folder import RUN_VERSION

TESTS = Path(__file__).resolve().parents[1] / "tests"

if __name__ == "__main__":
    folder = TESTS / "fixtures" / f"v{RUN_VERSION}"
    if folder.exists():
        sys.exit(f"{folder} exists. Delete it first, if that version was never released.")
    folder.mkdir(parents=True)
    settings = ["--config", str(TESTS / "jobs/small.toml"), "--updates", "2", "--eval.episodes", "4"]
    with contextlib.chdir(folder):  # so that no path of this machine is stored
        status = main(["train", *settings, "--out", "run"]) or main(["export", "run", "--out", "export"])
    if status:
        shutil.rmtree(folder)
    (folder / "run/.lock").unlink(missing_ok=True)
    for note in folder.rglob("commit_success.txt"):  # Orbax writes the absolute path there
        note.write_text(note.read_text().replace(f"{folder}/", ""))
    sys.exit(status)
