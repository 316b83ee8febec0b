"""`tribes COMMAND`: finds the command, and turns its errors into a message and an exit status."""

import importlib
import os
import signal
import sys
from collections.abc import Sequence

from tribes_jax._version import __version__
from tribes_jax.errors import InputError, RunError, suggest
from tribes_models.errors import ModelError

# name: (module in tribes_jax.cli with `main(argv) -> int | None`, one line of help).
# A module is imported only when its command runs, and imports JAX only after its flags are read.
COMMANDS = {
    "train": ("train", "Train a policy, or resume a run."),
    "eval": ("evaluate", "Score trained policies or scripted players on held-out episodes."),
    "study": ("study", "Test generalisation, cooperation or language in trained policies."),
    "replay": ("replay", "Watch an episode: an HTML page, a GIF or JSON."),
    "report": ("report", "Plot learning curves, and compare runs across seeds."),
    "sweep": ("sweep", "Train a grid of settings and seeds."),
    "export": ("export", "Write a run's adapters for tribes-jax, PEFT or vLLM."),
    "verify": ("verify", "Check an export, and that PyTorch gives the same decisions."),
    "bench": ("bench", "Measure speed, compile time and memory."),
    "plan": ("plan", "Estimate whether a run fits given GPUs. Needs no weights and no GPU."),
    "doctor": ("doctor", "Smoke-test a base model on this machine, before a long run."),
    "trust": ("trust", "Allow a downloaded run to import its code and use your API keys."),
    "presets": ("presets", "List the presets, or show the settings of one."),
}
ALIASES = {"evaluate": "eval"}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0 when it is done, 2 for bad input, 130 for Ctrl-C, or else 1."""
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except (InputError, ModelError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, RunError) else 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _dispatch(argv: list[str]) -> int:
    name = argv[0].lower() if argv else "--help"
    if name in ("-h", "--help", "help"):
        return _dispatch([argv[1], "--help", *argv[2:]]) if argv[1:] and argv[1][:1] != "-" else _print_help()
    if name == "--version":
        print(f"tribes-jax {__version__}")
        return 0
    name = ALIASES.get(name, name)
    if name not in COMMANDS:
        raise InputError(f"There is no command {argv[0]!r}. {suggest(name, COMMANDS)}")
    return importlib.import_module(f"tribes_jax.cli.{COMMANDS[name][0]}").main(argv[1:]) or 0


def _print_help() -> int:
    print("usage: tribes COMMAND [options]\n\nReinforcement learning for language-model agents, in JAX.\n")
    for name, (_, summary) in COMMANDS.items():
        print(f"  {name:<9} {summary}")
    print("\nStart with `tribes train --out runs/first`, which takes minutes on a CPU.")
    print("`tribes COMMAND --help` shows its options, and `tribes --version` the version.")
    return 0
