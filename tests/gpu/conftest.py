"""`pytest tests/gpu` uses a GPU where there is one, although all other tests run on the CPU."""

from pathlib import Path

import jax

from tribes_jax.jobs import devices


def pytest_configure(config):
    asked = (Path(config.invocation_params.dir, name.partition("::")[0]).resolve() for name in config.args)
    if (
        all(path.is_relative_to(Path(__file__).parent.resolve()) for path in asked)
        and devices._has_nvidia_gpu()
    ):
        jax.config.update("jax_platforms", "cuda,cpu")
