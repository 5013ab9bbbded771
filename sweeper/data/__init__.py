"""Turns files and Hub datasets into examples and then tokens, and caches them by fingerprint.

`prepare.py` is the way in. It has `readers/` yield rows, `rows/` make examples of them, and `tokens/` tokenise those,
with `chat/` for conversations. The result is a folder, which `prepared.py` reads.
"""
