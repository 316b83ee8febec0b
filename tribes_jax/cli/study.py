"""`tribes study KIND`."""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

from tribes_jax import envs
from tribes_jax.cli.flags import MAX_SEED, PLAYING, Parser, parse_with_config
from tribes_jax.config.schema import Config
from tribes_jax.envs.spec import load
from tribes_jax.errors import InputError, nearest

MAX_PLAYERS = 16
MAX_EPISODES = 16_384


class StudyKind(NamedTuple):
    summary: str
    fewest: int = 1  # players
    most: int = MAX_PLAYERS
    usual: tuple[str, ...] = ()  # the default players
    episodes: int = 64
    any_world: str | None = None  # its code in a world that has none of its own


KINDS = {
    "generalisation": StudyKind("Lifetime on other maps and under other rules."),
    "cross-play": StudyKind(
        "Win rates and ratings of each pair; in Tribes, lifetimes.",
        any_world="tribes_jax.jobs.cross_play:cross_play",
    ),
    "cooperation": StudyKind("Giving, raiding, hunting and restraint, by reward sharing."),
    "schelling": StudyKind(
        "Payoffs of cooperating and defecting, by how many cooperate.",
        fewest=2,
        most=2,
        usual=("talker", "raider"),
        episodes=256,
    ),
    "language": StudyKind("Ablations of speech and memory, and what the symbols mean.", most=1),
}
ALIASES = {"generalization": "generalisation", "crossplay": "cross-play"}


def main(argv: Sequence[str]) -> None:
    if not argv or argv[0].lower() in ("-h", "--help"):
        return main([argv[1], "--help", *argv[2:]]) if argv[1:] and argv[1][:1] != "-" else _print_help()
    name = argv[0].strip().lower().replace("_", "-")
    name = ALIASES.get(name, name)
    if name not in KINDS:
        raise InputError(
            f"There is no study {argv[0][:100]!r}. Did you mean `tribes study {nearest(name, KINDS)}`? "
            f"The kind comes first, and is one of: {', '.join(KINDS)}."
        )
    kind = KINDS[name]

    def trained_settings(options: argparse.Namespace) -> Config | None:
        """The world is by default the one that the first trained player learned in."""
        if not kind.fewest <= len(options.players) <= kind.most:
            wanted = f"{kind.most}" if kind.fewest == kind.most else f"{kind.fewest} to {kind.most}"
            raise InputError(
                f"`tribes study {name}` got {len(options.players)} players. "
                f"Name {wanted} before the flags: runs, exports or scripted players."
            )
        from tribes_jax.methods.seats import first_trained_config

        return first_trained_config(None, options.players)

    options, config = parse_with_config(_parser(name, kind), argv[1:], stored=trained_settings)
    if (study := config.env.world_spec.studies.get(name, kind.any_world)) is None:
        raise InputError(
            f"`tribes study {name}` is for Tribes, not for {config.env.name}. Use `tribes eval`."
        )

    from tribes_jax.methods.interface import EvalRequest

    request = EvalRequest(config, options.players, options.seed, options.overrides, options.episodes)
    load(study)(request, options.out, options.devices, *([options.vary] if "vary" in options else []))


def _parser(name: str, kind: StudyKind) -> Parser:
    players = " ".join(kind.usual or ("runs/a", "runs/b")[: kind.fewest + bool(kind.any_world)])
    worlds = [
        world
        for world, settings in envs.SETTINGS.items()
        if kind.any_world or name in settings.world_spec.studies
    ]
    parser = Parser(f"study {name}", kind.summary, f"{players} --out studies/a", uses=PLAYING, worlds=worlds)
    add = parser.add_argument
    player = "A run folder, FOLDER@N, an export, a PEFT folder or a scripted player's name."
    if kind.usual:
        player += f" The cooperator, then the defector; by default {' and '.join(kind.usual)}."
    if kind.any_world:
        player += " Outside Tribes, one run alone stands for its snapshots."
    add("players", nargs="*", default=list(kind.usual), metavar="PLAYER", help=player)
    parser.add_path("--out", "DIR", "Write JSON, CSV and a PNG into this folder.")
    if name == "generalisation":
        add(
            "--vary",
            nargs="+",
            action="append",
            default=[],
            metavar="KEY=VALUES",
            help="Rules to test in place of the default set, such as size=6,12. The keys of one --vary are "
            "combined, and it can be repeated.",
        )
    parser.add_count("--episodes", "Episodes for each estimate.", 1, MAX_EPISODES, default=kind.episodes)
    parser.add_count("--seed", "Seed of the held-out episodes.", 0, MAX_SEED, default=0)
    return parser


def _print_help() -> None:
    print("usage: tribes study KIND PLAYER... [--out DIR] [options]\n")
    print("Test generalisation, cooperation or language on held-out episodes.\n")
    for name, kind in KINDS.items():
        print(f"  {name:<15} {kind.summary}")
    print("\nExample:\n  tribes study generalisation runs/first --out studies/first")
    print("\n`tribes study KIND --help` shows a study's options.")
