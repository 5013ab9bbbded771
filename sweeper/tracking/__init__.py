"""Views of the store: W&B and the terminal. None of them can fail or stall a trial."""
