"""Has torch's compiler log each function that it traces."""

import logging


def install():
    import torch

    torch._logging.set_logs(dynamo=logging.INFO)
