"""What is known of the inputs that a spec names: its rows, its adapter and its chat template."""
