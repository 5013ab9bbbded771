"""Trains with compiled layers, but only with code that has given the plain layers' loss and gradients."""
