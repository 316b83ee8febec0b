"""`python -m tribes_jax` is the `tribes` command."""

import sys

from tribes_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
