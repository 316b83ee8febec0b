"""Write the small runs and exports that later versions must open: `python scripts/make_fixtures.py`.

They go to tests/fixtures/v<N>/, where N is the run folder's format version. Run it with that version's
release on PYTHONPATH. What is there already stays, since a release's fixtures must never be made again.
Beside them belongs documented-imports.txt, with each import line of that release's manual.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

from tribes_jax.cli.main import main
from tribes_jax.runs.folder import RUN_VERSION

TESTS = Path(__file__).resolve().parents[1] / "tests"
TRIBES = f"--config {TESTS / 'jobs/small.toml'} --eval.episodes 4"
NARROW = "--lora.rank 1 --lora.targets v_proj in_proj_qkv"
RUNS = {
    "run": TRIBES,
    "critic": f"{TRIBES} {NARROW} --critic.enabled --critic.width 4 --rollout.shared-noise 1",
    "random-weights": f"{TRIBES} {NARROW} --model.random-weights",
    "writer": "--env.name babyai --agent.kind write --model.revision v2 --env.wording terse "
    "--env.level GoToObjS6 --env.max-turns 3 --agent.menu --agent.max-episode-tokens 256 "
    "--agent.max-reply-tokens 16 --rollout.worlds 4 --rollout.max-in-flight 2 --lora.rank 2 "
    "--loss.echo 0.5 --filter.zero-advantage false --eval.episodes 2",
    "small": "--config babygrid-v0 --env.size 4 --env.toys 1 --env.max-steps 12 --learner.seeds 2 "
    "--learner.episodes 6 --learner.block 2 --learner.window 2 --learner.delay 2 "
    "--learner.conditions A_end_to_end C_baby_surprise",
}
EXPORTS = {"export": "run", "writer-export": "writer"}


def tribes(command: str) -> None:
    if main(command.split()):
        sys.exit(f"`tribes {command}` failed.")


def make_run(name: str) -> None:
    """Beside the run goes the metrics line of its next update, which a resume must reproduce."""
    tribes(f"train {RUNS[name]} --updates 2 --checkpoint.keep 1 --out {name}")
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(name, Path(scratch, name))
        tribes(f"train --resume {copy} --updates 3")
        record = json.loads((copy / "metrics.jsonl").read_text().splitlines()[-1])
    Path(f"{name}-next-update.json").write_text(json.dumps(record, indent=2) + "\n")
    Path(name, ".lock").unlink(missing_ok=True)
    for note in Path(name).rglob("commit_success.txt"):  # Orbax writes the absolute path there
        note.write_text(note.read_text().replace(f"{Path.cwd()}/", ""))


if __name__ == "__main__":
    folder = TESTS / "fixtures" / f"v{RUN_VERSION}"
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(folder):  # so that no path of this machine is stored
        for name in RUNS:
            if not Path(name).exists():
                make_run(name)
        for name, run in EXPORTS.items():
            if not Path(name).exists():
                tribes(f"export {run} --out {name}")
