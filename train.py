"""The same as `tribes train`. Try `python train.py --help`."""

import sys

from tribes_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
