import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """These models are so small that optimising their machine code takes far longer than running it."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", not request.node.get_closest_marker("slow"))
    yield
    jax.config.update("jax_disable_most_optimizations", before)
