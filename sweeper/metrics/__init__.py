"""The scorers of the metrics in `spec/metrics.py`. They need no torch."""
