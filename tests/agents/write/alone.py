def play_alone(sampler, world, tasks, keys, bank=None, *, temperature=None, player=None):
    """A transcript for each task, in a world with one speaker."""
    (learner,) = world.lineup
    adapters, lineups = {learner: sampler.agent.adapter(bank)}, [world.lineup] * len(tasks)
    return [
        own for (own,) in sampler.play_lineups(world, tasks, keys, lineups, adapters, temperature, player)
    ]
