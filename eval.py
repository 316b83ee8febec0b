"""The same as `tribes eval`. Try `python eval.py --help`."""

import sys

from tribes_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
