"""Which examples make each step, and how they become tensors."""
