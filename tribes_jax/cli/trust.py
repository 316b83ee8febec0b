"""`tribes trust`."""

from collections.abc import Sequence

from tribes_jax.cli.flags import Parser
from tribes_jax.jobs.config import flag
from tribes_jax.jobs.config_files import flatten
from tribes_jax.jobs.config_values import show
from tribes_jax.jobs.stored_trust import trust_stored
from tribes_jax.terminal import say


def main(argv: Sequence[str]) -> None:
    parser = Parser("trust", "Let a run or an export import the code that it names, and use your keys.")
    parser.add_argument(
        "run", metavar="RUN", help="A run folder or an export, whose config.json you have read."
    )
    source = parser.parse(argv).run

    from tribes_jax.jobs.seats import stored_settings

    trusted = trust_stored(flatten(stored_settings(source) or {}, source), source)
    for name, value in trusted.items():
        say(f"Trusted: {flag(name)} {show(value)}")
    if not trusted:
        say(f"{source} names no code and no service, so it needs no trust.")
