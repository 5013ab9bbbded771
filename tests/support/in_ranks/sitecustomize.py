import importlib
import os

if "RANK" in os.environ:
    for name in os.environ["IN_RANKS"].split():
        importlib.import_module(name).install()
