"""`tribes presets`."""

import json
from collections.abc import Sequence

from tribes_jax.cli.flags import Parser
from tribes_jax.config.presets import describe_preset, load_config, preset_files
from tribes_jax.terminal import aligned


def main(argv: Sequence[str]) -> None:
    parser = Parser(
        "presets",
        "List the presets, or print the settings of one as a file for --config.",
        "",
        "babyai-9b > mine.json",
    )
    parser.add_argument("name", nargs="?", metavar="PRESET|FILE", help="The preset or file to print.")
    options = parser.parse(argv)
    if options.name is not None:
        print(json.dumps(load_config(options.name).to_json(to_edit=True), indent=2))
        return
    print(*aligned((name, describe_preset(path)) for name, path in preset_files().items()), sep="\n")
