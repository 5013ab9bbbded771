"""Reads files and Hub datasets as rows. Each kind of file has one module, and one line in `kinds.py`."""
