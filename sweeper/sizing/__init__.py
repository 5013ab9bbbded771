"""How much memory a trial takes, and how it steps down to fit. Arithmetic only: nothing is loaded."""
