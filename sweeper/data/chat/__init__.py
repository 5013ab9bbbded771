"""Turns conversations into what a model is asked and should write, in its own chat template."""
