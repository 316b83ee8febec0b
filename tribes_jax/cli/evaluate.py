"""`tribes eval`, which is also `python eval.py`."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tribes_jax.cli.flags import MAX_SEED, PLAYING, Parser, parse_with_config
from tribes_jax.config.schema import Config
from tribes_jax.errors import InputError
from tribes_jax.files import read_json


def main(argv: Sequence[str]) -> None:
    parser = Parser(
        "eval",
        "Score trained policies or scripted players on held-out episodes, with 95% confidence intervals. A "
        "run plays with its stored settings, which flags override.",
        "--checkpoint runs/first --episodes 512",
        "--seats runs/first talker talker raider --env.size 16",
        "--policy base --config babyai-smol --out before.json",
        uses=(*PLAYING, "rollout.retries", "eval.episodes", "eval.rollouts_per_task", "eval.opponent"),
        first=("env.name", "agent.temperature"),
    )
    add = parser.add_argument
    add("--checkpoint", metavar="RUN", help="A run folder, FOLDER@N, an export or a PEFT folder.")
    add("--policy", metavar="NAME", help="A scripted player, or `base` for a text policy with no adapter.")
    add("--seats", nargs="+", metavar="SEAT", help="For each team, a RUN or a scripted player's name.")
    parser.add_path("--out", "FILE", "Write the whole evaluation to this JSON file.")
    parser.add_count("--episodes", "Episodes in all (default --eval.episodes).", 1, 1_000_000)
    parser.add_count("--rollouts-per-task", "In place of --episodes, for a fixed set of tasks.", 1, 10_000)
    parser.add_count("--seed", "Seed of the held-out episodes.", 0, MAX_SEED, default=0)
    add("--all-snapshots", action="store_true", help="Score each snapshot of a text policy, into --out DIR.")
    parser.add_path("--against", "FILE", "Compare a text policy with this evaluation, by a paired test.")
    options, config = parse_with_config(parser, argv, stored=_trained_settings)
    if (options.all_snapshots or options.against) and not config.agent.traits.generates:
        raise InputError("--all-snapshots and --against are for --agent.kind write. Leave them out.")
    if options.all_snapshots and (options.against or not options.checkpoint):
        raise InputError("--all-snapshots takes its run from --checkpoint RUN, and no --against.")
    earlier = options.against and _read_evaluation(options.against)

    from tribes_jax.jobs.evaluate import evaluate, evaluate_snapshots
    from tribes_jax.methods.interface import EvalRequest

    seats = options.seats or options.policy or _as_path(options.checkpoint)
    request = EvalRequest(
        config, seats, options.seed, options.overrides, options.episodes, options.rollouts_per_task
    )
    job = evaluate_snapshots if options.all_snapshots else evaluate
    result = job(request, options.out, options.devices)
    if earlier:
        from tribes_jax.analysis.write_evaluation import show_comparison

        print(f"Against {options.against}:")
        show_comparison(earlier, result)


def _read_evaluation(path: Path) -> dict[str, Any]:
    evaluation = read_json(path)
    if "episode_scores" not in evaluation:
        raise InputError(f"--against {path} is not an evaluation of a text policy. Use `tribes eval --out`.")
    return evaluation


def _as_path(source: str) -> str:
    """So that a run folder named like a scripted player is not taken for one."""
    return f"./{source}" if source.strip().isidentifier() else source


def _trained_settings(options: argparse.Namespace) -> Config | None:
    """The world is by default the one that the checkpoint, or else the first trained seat, learned in."""
    if options.checkpoint and options.policy:
        raise InputError("Give --checkpoint or --policy, not both. To mix players, use --seats.")
    if options.policy and options.seats:
        raise InputError("Give --policy or --seats, not both.")
    if not (options.checkpoint or options.policy or options.seats):
        raise InputError("Say who plays: --checkpoint RUN, --policy NAME or --seats A B C D.")
    from tribes_jax.methods.seats import first_trained_config

    return first_trained_config(options.checkpoint, options.seats or ())
