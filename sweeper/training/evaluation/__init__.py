"""What a model scores on the eval set, and what it answers."""
