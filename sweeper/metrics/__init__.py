"""Computes the metrics of `spec/metrics.py`, and calls users' own. It needs no torch."""
