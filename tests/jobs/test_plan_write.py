"""Plans for the agent that writes."""

import math
import re

import jax
import pytest

from tests.compilations import compile_optimized
from tests.jobs.test_plan import assert_near
from tribes_jax import hardware
from tribes_jax.config.history import affects_learning
from tribes_jax.config.presets import load_config
from tribes_jax.hardware import GIB, GPUS, MEMORY_SHARE, this_cpu
from tribes_jax.jobs.plan import describe
from tribes_jax.methods.base_model import unrolls
from tribes_jax.methods.plan import advice, make_plan, remedy
from tribes_jax.rl.mesh import make_mesh
from tribes_jax.rl.write.learner import WriteLearner
from tribes_models.base import PUBLISHED_SHAPES
from tribes_models.kernels import CPU
from tribes_models.slot_cache import empty_cache
from tribes_models.weights import abstract_model


@pytest.fixture(autouse=True)
def nothing_is_fetched(monkeypatch):
    monkeypatch.delattr("tribes_models.hub._download")
    monkeypatch.delenv(MEMORY_SHARE, raising=False)


def planned(preset, count=1, device=GPUS["h100"], **changes):
    changes = {name.replace("__", "."): value for name, value in changes.items()}
    return make_plan(load_config(preset, changes), device, count)


@pytest.mark.parametrize("preset", ["babyai-9b", "diplomacy-9b"])
def test_the_9b_presets_fit_four_h100s(preset):
    assert "This fits 4 × H100" in describe(planned(preset, 4))


def test_the_235b_needs_eight_b200s(monkeypatch):
    plan = planned("diplomacy-235b", 8)
    assert not plan.fits and any("8 × B200" in sentence for sentence in advice(plan))
    monkeypatch.setenv(MEMORY_SHARE, "0.95")
    assert planned("diplomacy-235b", 8, GPUS["b200"]).fits


def test_the_slots_are_counted_as_they_are_made_and_the_batch_adds_nothing():
    work = planned("babyai-9b", 1, this_cpu()).workload
    made = jax.eval_shape(
        lambda: empty_cache(work.shape, "float32", 32, 6144 - work.prefix_length, CPU).layers
    )
    assert work.slot_bytes == pytest.approx(
        sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(made)), rel=0.01
    )
    assert planned("babyai-9b", rollout__worlds=4096).footprint == planned("babyai-9b").footprint


@pytest.mark.parametrize(
    ("changes", "cure"),
    [
        ({"rollout__max_in_flight": 1024, "optim__remat": True}, {"rollout.max_in_flight"}),
        ({"optim__microbatch": 2}, {"optim.microbatch", "optim.remat"}),
    ],
)
def test_a_remedy_eases_the_stage_that_is_too_large(changes, cure):
    start = planned("babyai-9b", 1, hardware.Device("GPU", "gpu", 38 * GIB, 1e15, 1e12), **changes)
    found = remedy(start)
    before, after = start.workload.config.flat(), found.workload.config.flat()
    assert found.fits and {name for name in before if before[name] != after[name]} == cure
    assert not any(map(affects_learning, cure))


def test_episodes_that_are_too_long_are_told_to_shrink():
    assert "--agent.max-episode-tokens" in " ".join(
        advice(planned("babyai-9b", agent__max_episode_tokens=200_000))
    )


@pytest.mark.slow
def test_a_gradient_at_32000_tokens_is_near_what_xla_sets_aside():
    """The plan for a CPU, since no other compiler is at hand."""
    changes = {"agent__max_episode_tokens": 32_000, "model__dtype": "float32", "optim__remat": True}
    work = planned("babyai-9b", 1, this_cpu(), **changes).workload
    config, mesh = work.config, make_mesh(work.config.mesh, jax.devices()[:1])
    model = abstract_model(work.shape, "float32", mesh)
    learner = WriteLearner(work.agent, model, mesh, config.loss, config.optim, 1)
    compiled = compile_optimized(learner.traced_gradient().lower())
    assert_near(work.stages()["learning"][-1], compiled.memory_analysis().temp_size_in_bytes)
    length = work.learner.lengths[-1]
    shapes = {tuple(map(int, own.split(","))) for own in re.findall(r"f32\[([\d,]+)\]", compiled.as_text())}
    assert not [shape for shape in shapes if sum(size >= length for size in shape) > 1]
    assert max(map(math.prod, shapes)) < length * min(length * work.shape.heads, work.shape.vocabulary) / 4


@pytest.mark.parametrize(
    ("preset", "platform", "expected"),
    [("babyai-9b", "gpu", True), ("babyai-9b", "cpu", False), ("diplomacy-9b", "gpu", False)],
)
def test_a_text_policy_is_unrolled_on_a_gpu_unless_its_episodes_would_not_fit(preset, platform, expected):
    """Unrolled, the gradient of diplomacy-9b takes 84 GiB on an H100 by XLA's count, and otherwise 32."""
    config = load_config(preset, {})
    assert unrolls(config, PUBLISHED_SHAPES[config.model.base], platform) == expected
