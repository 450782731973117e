"""From operations to calls: of a delegate where one can take them, and of the runtime's kernels otherwise."""
