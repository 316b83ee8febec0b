"""Reading the manual's code. `python -m tests.manual.pages PAGE` runs a page's, in the working folder."""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMAND = re.compile(r'(?:python (train|eval)\.py|tribes(?= )|make (train) ARGS=")([^"]*)"?')

_TRIBES = {"updates": 20, "env.size": 5, "env.units": 2, "env.ticks": 4, "eval.episodes": 4}
_WRITER = {"updates": 1, "rollout.worlds": 2, "rollout.group_size": 2, "filter.zero_advantage": False}
# The commands run as they are written, on presets that are cut down to take seconds.
CUT_DOWN = {
    "tribes-tiny": _TRIBES,
    "tribes-tiny-long": _TRIBES | {"updates": 2, "rollout.worlds": 16},
    "tribes-tiny-social": _TRIBES | {"updates": 2, "optim.minibatches": 2},
    "tribes-smol": _TRIBES | {"updates": 2, "schedule.imitate_updates": 1, "optim.minibatches": 2},
    "babyai-tiny": {"updates": 1},
    "diplomacy-tiny": {"updates": 1},
    "diplomacy-tiny-league": {"updates": 1, "env.phases": 1, "eval.episodes": 2},
    "kuhn-smol": _WRITER | {"eval.episodes": 1},
    "babygrid-v0": {"learner.seeds": 8},
    "babyai-smol": _WRITER | {"eval.episodes": 2},
    "diplomacy-smol": _WRITER | {"eval.episodes": 1, "agent.max_reply_tokens": 64},
}
# These follow a command that names SmolLM2 and no preset.
CUT_DOWN_FLAGS = "--updates 2 --rollout.worlds 2 --rollout.group-size 2 --agent.max-reply-tokens 4"
CUT_DOWN_FLAGS += " --filter.zero-advantage false --eval.episodes 2"
DATA = {
    "train.jsonl": [{"prompt": f"What is {n} + 1?", "answer": n + 1} for n in range(20)],
    "test.jsonl": [{"prompt": [{"role": "user", "content": f"{n} + 2?"}], "answer": n + 2} for n in range(2)],
    "chats.jsonl": [{"prompt": f"What is {n} + 3?", "completion": str(n + 3)} for n in range(2)],
}
DOES_NOT_FIT = {
    r"^tribes train.*--model\.base Qwen/": "it needs Qwen's weights",
    r"^(?!tribes (plan|presets)|python eval\.py).*(-0\.8b|-9b|runs/rl)": "it needs GPUs",
    r"CUDA_|--coordinator|^srun|^export ": "it needs several GPUs, hosts or a paid endpoint",
    r"^(pip|source|make (?!train))": "it sets this machine up, or runs the tests",
    r"^(tribes bench|python -m benchmarks|python scripts/)": "it measures for minutes",
    r"v03-sweep\.json": "another project's file",
}


def blocks(page):
    """The language and text of each block of code."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def lines(block):
    joined = re.sub(r"\s+#.*", "", block.replace("\\\n", " "))
    return [line.strip() for line in re.split(r"\n|&&", joined) if line.strip()]


def arguments(line):
    """Those of `tribes`, or None for any other program."""
    match = COMMAND.fullmatch(line)
    return match and [*filter(None, match.group(1, 2)), *shlex.split(match[3])]


def fits(line):
    return not any(re.search(pattern, line) for pattern in DOES_NOT_FIT)


def run(page):
    from tribes_jax.cli.main import main
    from tribes_jax.config import presets

    real, folder = presets.preset_files(), Path(tempfile.mkdtemp(dir="."))
    for name, settings in CUT_DOWN.items():
        (folder / f"{name}.toml").write_text(json.dumps({"extends": str(real[name]), **settings}))
    presets.preset_files = lambda: real | {name: folder.absolute() / f"{name}.toml" for name in CUT_DOWN}
    Path("examples").symlink_to(ROOT / "examples")
    Path("mine.toml").write_text('extends = "tribes-tiny"\nupdates = 2\n')
    for name, rows in DATA.items():
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    sys.path.append(str(Path.cwd()))

    def provide(text):
        """A page may read a run that another page makes."""
        for seed, name in enumerate(("runs/a", "runs/b", "runs/c", "runs/smol")):
            if re.search(rf"(?<!--out ){name}\b", text) and not Path(name).exists():
                preset = "babyai-smol" if name == "runs/smol" else "tribes-tiny"
                assert not main(["train", "--config", preset, "--seed", str(seed), "--out", name])

    names = {"__name__": "manual"}
    for language, block in blocks(page):
        if language == "python" and (file := re.match(r"# (\w+\.py)\n", block)):
            Path(file[1]).write_text(block)
        elif language == "python":
            provide(block)
            exec(compile(block, str(page), "exec"), names)
        for line in filter(fits, lines(block)) if language == "sh" else ():
            print(f"$ {line}", flush=True)
            provide(line)
            if own := arguments(line):
                on_smol = re.search(r"^tribes train --env\.name .*SmolLM2", line)
                assert not main(own + (CUT_DOWN_FLAGS.split() if on_smol else [])), line
            else:
                assert line.startswith("python examples/"), f"This check cannot run: {line}"
                subprocess.run([sys.executable, *shlex.split(line)[1:]], check=True)


if __name__ == "__main__":
    run(ROOT / sys.argv[1])
