"""XLA's own figure for a program's memory."""


def device_bytes(program):
    """What XLA sets aside on one device to run it."""
    memory = program.lower().compile().memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
