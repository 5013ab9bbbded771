"""What runs inside the ranks. Nobody imports this package: `torchrun -m sweeper.training` starts it."""
