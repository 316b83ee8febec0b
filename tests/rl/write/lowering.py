"""A learner's gradient from shapes alone."""

import jax

from tribes_jax.agents.banks import bank_shapes
from tribes_jax.rl.mesh import replicated
from tribes_jax.rl.write.batches import padded
from tribes_jax.rl.write.objectives import weigh
from tribes_jax.rl.write.schedule import Phase


def longest_gradient(learner):
    """Lowered, for one microbatch of the longest rows."""

    def placed(tree, sharding):
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)

    agent, model, whole, length = learner.agent, learner.model, replicated(learner.mesh), learner.lengths[-1]
    bank = bank_shapes(model.shape, agent.lora, head=False)
    opening = jax.eval_shape(agent.prefix, model, bank)
    batch = padded(agent, [], [], (learner._rows_at(length), length, agent.menu_width([])))
    by_row = placed((*batch, jax.eval_shape(learner._zero_totals, bank, opening)), learner._by_row)
    weights = placed(weigh(Phase("dppo", 0.0), learner.loss, 1, 1), whole)
    return learner._add.lower(model, *placed((bank, opening), whole), *by_row, weights)
