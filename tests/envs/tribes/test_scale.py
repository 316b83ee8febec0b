"""Large worlds: cost grows in step with units and cells, and no count overflows."""

import dataclasses
import math

import jax
import jax.extend
import numpy as np
import pytest

import tribes_jax
from tribes_jax.envs.tribes.settings import TribesSettings
from tribes_jax.envs.tribes.state import Act


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def cost(**settings):
    """Operations, and the elements that they write, in a reset, a player's turn and a step."""
    env = tribes_jax.make("tribes", **settings)

    def turn(key):
        state, timestep = env.reset(key)
        return env.step(key, state, env.players["hunter"](key, timestep.obs))

    program = list(equations(jax.make_jaxpr(turn)(jax.random.key(0)).jaxpr))
    return len(program), sum(math.prod(out.aval.shape) for each in program for out in each.outvars)


def test_ten_times_the_units_and_cells_is_ten_times_the_work_and_the_same_program():
    (operations, elements), (more_operations, more_elements) = (
        cost(size=30, units=200),
        cost(size=95, units=2000),
    )
    assert more_elements <= 11 * elements
    assert more_operations <= 1.1 * operations


def test_every_setting_at_its_limit_gives_a_valid_program():
    for limit in ("low", "high"):
        fields = [
            field for field in dataclasses.fields(TribesSettings) if type(field.default) in (int, float)
        ]
        env = tribes_jax.make("tribes", **{field.name: field.metadata[limit] for field in fields})
        key = jax.random.key(0)
        state, timestep = jax.eval_shape(env.reset, key)
        for player in env.players.values():
            action = jax.eval_shape(player, key, timestep.obs)
        assert jax.eval_shape(env.step, key, state, action) == (state, timestep)


@pytest.mark.parametrize(("size", "units"), [(2, 31), (2, 8191), (1024, 65_536)])
def test_counts_are_exact_with_everyone_on_the_last_cell(size, units):
    env = tribes_jax.make("tribes", size=size, units=units, symbols=2, max_energy=250)

    @jax.jit
    def crowd(key, action):
        state, _ = env.reset(key)
        return env.step(key, state._replace(cell=state.cell * 0 + size * size - 1), action)[1].obs

    obs = jax.device_get(crowd(jax.random.key(0), np.tile(np.int32([Act.GIVE, 2, 0]), (4 * units, 1))))
    assert (obs.kin == [units - 1, 0, 0, 0, 0]).all()
    assert (obs.strangers == [3 * units, 0, 0, 0, 0]).all()
    assert (obs.heard_kin == [0, units - 1]).all()
    assert (obs.heard_strangers == [0, 3 * units]).all()
    assert (obs.off_map == [False, False, True, True, False]).all()
    # All give 3 and lose 1. The weakest gets every gift but its own, which goes to the next.
    energy = np.sort(obs.energy.reshape(4, units))
    assert (energy[:, :-2] == 12).all()
    assert (energy[:, -2:] == [15, min(12 + 3 * (units - 1), 250)]).all()
