"""Says which commands start warm, and what is imported for each. Every Python pays for what this file imports."""

import os

TRAINING = ["pydantic.main", "torch", "torch.distributed.run", "transformers", "accelerate", "peft", "bitsandbytes"]
# What `sweeper/training/__main__.py` hides. Libraries note at import whether these are there.
HIDDEN_FROM_RANKS = ["wandb", "datasets", "pandas", "scipy", "sklearn"]

RANK = {"imports": TRAINING, "hidden": [*HIDDEN_FROM_RANKS, "deepspeed"]}
DEEPSPEED_RANK = {"imports": [*TRAINING, "deepspeed"], "hidden": HIDDEN_FROM_RANKS}
PROGRAM = {"imports": TRAINING, "hidden": []}


def recognise(arguments):
    """Returns what a fork needs to run `python ARGUMENTS`, or None if that should start cold."""
    flags = []
    while arguments[:1] in (["-P"], ["-u"]):
        flags.append(arguments.pop(0))
    if arguments[:1] != ["-m"] or len(arguments) < 2:
        return None
    libraries = _libraries_of_module(arguments[1])
    if libraries is None:
        return None
    return {"flags": flags, "module": arguments[1], "arguments": arguments[2:], "libraries": libraries}


def _libraries_of_module(module):
    if module == "sweeper.training":
        return _libraries_of_rank()
    if module == "torch.distributed.run":
        return RANK
    if module.startswith("sweeper.training.tools."):
        return PROGRAM
    return None


def _libraries_of_rank():
    import json
    from pathlib import Path

    spec = json.loads(Path(os.environ["SWEEPER_ATTEMPT"], "request.json").read_bytes())["spec"]
    if spec["model"]["trust_remote_code"]:  # nothing is hidden from such a rank, and a test should see that
        return None
    if spec["resources"]["strategy"].startswith("zero"):
        return DEEPSPEED_RANK
    return RANK
