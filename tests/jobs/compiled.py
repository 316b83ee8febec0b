"""The training step of a plan, traced with shapes alone."""

import jax

from tribes_jax.rl.mesh import BY_TICK_AND_WORLD, BY_WORLD, replicated


def traced(trainer):
    """The programs that collect and learn."""

    def placed(tree, sharding):
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree
        )

    mesh = trainer.mesh
    state = placed(jax.eval_shape(trainer._init, jax.numpy.uint32(0)), replicated(mesh))
    collect = trainer.collect.trace(trainer.model, state)
    played = zip(collect.out_info, (BY_TICK_AND_WORLD, BY_WORLD), strict=True)
    played = [placed(tree, jax.NamedSharding(mesh, spec)) for tree, spec in played]
    return collect, trainer.learn.trace(trainer.model, state, *played)


def device_bytes(program):
    """What XLA sets aside on one device to run it."""
    memory = program.lower().compile().memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
