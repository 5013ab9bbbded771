"""Says which commands start warm, and what is imported for each. Every Python pays for what this file imports."""

import os

# Python or a library reads some variables as it starts, so a server serves only the stubs that agree with it on those.
READ_BY_ALL = "(PYTHON|OMP_|MKL_|GLIBC_|LD_|LC_).*|LANG"
READ_BY_WANDB = READ_BY_ALL + "|XDG_.*|HOME|TMPDIR"
READ_BY_TORCH = READ_BY_WANDB + "|(HF_|HUGGINGFACE_|TRANSFORMERS_|DATASETS_|TORCHDYNAMO_|CUDA_|DS_).*"

SPEC = ["chardet", "psutil", "sweeper.spec"]
STORE = ["filelock", "numpy", "rich.console", "sqlalchemy.dialects.postgresql", "sqlalchemy.dialects.sqlite"]
SEARCH = ["alembic.command", "click", "jinja2", "optuna.storages._rdb.models", "scipy.optimize", "scipy.special"]
TRAINING = ["torch", "torch.distributed.run", "transformers.optimization", "accelerate", "peft", "bitsandbytes"]
# What `sweeper/training/__main__.py` hides. Libraries note at import whether these are there.
HIDDEN_FROM_RANKS = ["wandb", "datasets", "pandas", "scipy", "sklearn"]

DRIVER = {
    "imports": [*SPEC, *STORE, *SEARCH, "sweeper.cli", "sweeper.api.run"],
    "hidden": [],
    "reads": READ_BY_ALL,
}
WANDB = {
    "imports": [*SPEC, *STORE, "pandas", "wandb", "wandb_workspaces.workspaces", "sweeper.tracking.wandb.summary"],
    "hidden": [],
    "reads": READ_BY_WANDB,
}
RANK = {
    "imports": [*SPEC, *TRAINING, "sweeper.training.loop"],
    "hidden": [*HIDDEN_FROM_RANKS, "deepspeed"],
    "reads": READ_BY_TORCH,
}
DEEPSPEED_RANK = {
    "imports": [*SPEC, *TRAINING, "deepspeed", "sweeper.training.loop"],
    "hidden": HIDDEN_FROM_RANKS,
    "reads": READ_BY_TORCH,
}
TORCH_PROGRAM = {
    "imports": [*SPEC, *TRAINING, "transformers.trainer"],
    "hidden": [],
    "reads": READ_BY_TORCH,
}

BY_MODULE = {
    "sweeper": DRIVER,
    "sweeper.tracking.wandb.publisher": WANDB,
    "sweeper.training.tools.shapes": TORCH_PROGRAM,
    "torch.distributed.run": RANK,
    "wandb": WANDB,
}
BY_SCRIPT = {"sweeper": DRIVER, "torchrun": RANK}


def recognise(arguments):
    """Returns what a fork needs to run `python ARGUMENTS`, or None if that should start cold."""
    if "PYTHONPROFILEIMPORTTIME" in os.environ or os.isatty(1):  # a fork would import less, or buffer otherwise
        return None
    flags = []
    while arguments[:1] in (["-P"], ["-u"]):
        flags.append(arguments.pop(0))
    match arguments:
        case ["-m", "sweeper.training"]:
            libraries = _libraries_of_rank()
        case ["-m", module, *_]:
            libraries = BY_MODULE.get(module)
        case [script, *_] if not script.startswith("-"):
            libraries = _libraries_of_script(script)
        case _:
            libraries = None
    if libraries is None:
        return None
    return {"flags": flags, "arguments": arguments, "libraries": libraries}


def _libraries_of_rank():
    import json
    from pathlib import Path

    spec = json.loads(Path(os.environ["SWEEPER_ATTEMPT"], "request.json").read_bytes())["spec"]
    if spec["model"]["trust_remote_code"]:  # little is hidden from such a rank, and a test should see that
        return None
    if spec["resources"]["strategy"].startswith("zero"):
        return DEEPSPEED_RANK
    return RANK


def _libraries_of_script(script):
    if "SWEEPER_ATTEMPT" in os.environ and _uses_transformers(script):
        return TORCH_PROGRAM
    return BY_SCRIPT.get(script.rpartition("/")[2])


def _uses_transformers(script):
    try:
        with open(script, "rb") as source:  # noqa: PTH123  # pathlib takes a while to import
            return b"\nfrom transformers import " in source.read()
    except OSError:
        return False
