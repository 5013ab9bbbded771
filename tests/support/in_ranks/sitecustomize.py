import importlib
import os
import sys

# RANK would not tell: a rank's supervisor and the compiler's helpers have it too, and would each import torch.
if "sweeper.training" in sys.orig_argv[:4]:
    for name in os.environ["IN_RANKS"].split():
        importlib.import_module(name).install()
