"""Every test runs on four simulated CPU devices, and all share one compilation cache.

Most programs here are so small that optimising them takes far longer than running them. So only tests marked
`optimized` or `slow` get optimised machine code. Subprocesses inherit that, and the cache keeps both kinds.
"""

import copy
import functools
import gc
import os
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# XLA's older code generator, with one LLVM module to a program, compiles in a third of the time.
QUICK_TO_COMPILE = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
# These files go first, so that the workers end on short ones, and together.
LONGEST = (
    *(
        "examples/test_signalling",
        "jobs/test_pinned_weights",
        "jobs/test_fixtures",
        "extend/test_right_scores",
    ),
    *(
        "rl/test_trainer",
        "jobs/test_train",
        "rl/test_whitening",
        "rl/write/test_trainer",
        "robust/test_limits",
    ),
    *("jobs/test_verify", "rl/test_packing", "robust/test_growth"),
)

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".pytest_cache" / "jax"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("TRIBES_PROGRESS", "0")  # or a slow machine would add lines to stderr
gc.set_threshold(50_000, 20, 100)  # imports and tracing make millions of objects that live on

import jax  # noqa: E402

jax.config.update("jax_num_cpu_devices", 4)


def pytest_configure(config):
    # XLA aborts at a flag that it does not know, so any other version than the pinned one keeps its defaults.
    pinned = f"jaxlib=={version('jaxlib')}" in (ROOT / "constraints.txt").read_text().split()
    if pinned and config.option.markexpr == "not slow":
        os.environ.setdefault("XLA_FLAGS", QUICK_TO_COMPILE)
    # Tests shard the base, which needs more threads (see jobs/devices.py). Subprocesses choose their own.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PJRT_NPROC", "16")
        jax.devices()


@pytest.fixture(autouse=True)
def no_threads_left_to_subprocesses():
    yield
    os.environ.pop("PJRT_NPROC", None)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    places = {f"tests/{name}.py": place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.nodeid.partition("::")[0], len(places)))
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Not a fixture, since those of a whole module would come before it."""
    quick = not any(map(item.get_closest_marker, ("optimized", "slow")))
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(int(quick))
    jax.config.update("jax_disable_most_optimizations", quick)


@pytest.fixture(scope="session", autouse=True)
def own_record_of_trust(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session", autouse=True)
def quick_starts():
    """Hundreds of runs would each wait for the disk, and read every installed package's metadata."""
    from tribes_jax.runs import provenance

    software = functools.cache(provenance.software)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(provenance, "software", lambda: copy.deepcopy(software()))
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session")
def reference_data():
    folder = os.environ.get("TRIBES_REFERENCE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("TRIBES_REFERENCE_DATA does not name a folder of third-party reference files")
    return Path(folder)
