"""`tribes doctor`."""

from collections.abc import Sequence

from tribes_jax.cli.flags import Parser, parse_with_config
from tribes_jax.cli.verify import report
from tribes_jax.jobs.devices import start_devices


def main(argv: Sequence[str]) -> int:
    parser = Parser("doctor", "Try a configuration's base on this machine's devices, before a long run.")
    options, config = parse_with_config(parser, argv)
    print(start_devices(options.devices), flush=True)

    from tribes_jax.jobs.doctor import examine

    return report(examine(config))
