"""Every setting, declared and documented once. docs/spec.md is generated from this file."""

import math
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, JsonValue, Tag, TypeAdapter

from sweeper.spec.budget import Budget
from sweeper.spec.classes import ByClass
from sweeper.spec.kinds import BUILT_IN, RESUMABLE_SCRIPT, SCRIPT, TrialKind
from sweeper.spec.limits import Limit
from sweeper.spec.metrics import KINDS, LOSS_METRICS, METRICS, REPORTED_TOGETHER, Objective
from sweeper.spec.objectives import FORMATS, OBJECTIVES, OWN_SETTINGS, SFT, TrainingObjective
from sweeper.spec.space import Search, Space, space_size
from sweeper.spec.strategies import STRATEGIES, Strategy
from sweeper.spec.values import (
    AutoSwitch,
    Count,
    Duration,
    Fractions,
    Number,
    Positive,
    Section,
    Size,
    Text,
    Texts,
    Whole,
    either,
)
from sweeper.spec.variants import LORA_SETTINGS, Variant, apart, key_of, union, variants_of

SPLITS = ("train", "eval", "test")


def _template_values(values: dict[str, Any]) -> dict[str, Any]:
    for name in values:
        if not name.isidentifier() or name in ("messages", "add_generation_prompt"):
            raise ValueError(f"cannot set {name}")
    return values


class Model(Section):
    name: Text
    """Hub id or folder. Causal or encoder-decoder is detected."""
    revision: Text | None = None
    """Branch, tag or commit. The commit is pinned when the study is created."""
    adapter: Text | None = None
    """A LoRA folder or Hub id to [go on from](objectives.md#going-on-from-an-adapter). One given as `name` means
    the same."""
    quantization: Literal["auto", "nf4", "fp4", "int8", "none"] = "auto"
    """`auto` is `nf4` for LoRA and `none` for full tuning. A checkpoint that is already quantised overrules it."""
    double_quant: bool = True
    """Also quantise the 4-bit scales."""
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """`auto` is `bf16` where the device has it, else `fp16` on a GPU (never for T5 or Gemma 3), else `fp32`."""
    attention: Literal["auto", "sdpa", "eager", "flash_attention_2"] = "auto"
    """`auto` is the model's default, usually `sdpa`; or `eager` for a bf16 encoder-decoder on the CPU."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
    pad_token: Text | None = None
    """A token of the vocabulary or of `added_tokens`. Defaults to the tokenizer's, else to EOS."""
    added_tokens: Texts = Field(default=[])
    """New tokens, or untrained ones of the vocabulary. Their embeddings are trained and saved."""
    chat_template: Text | None = None
    """A name such as `chatml`, Jinja text or a file. Defaults to the tokenizer's, else to a plain one."""
    chat_template_args: Annotated[dict[str, JsonValue], AfterValidator(_template_values)] = Field(default={})
    """Values for the template, such as `{enable_thinking: false}`."""


class HubSource(Section):
    hub: Text
    """Dataset id, as `datasets.load_dataset` takes it; or a local file, glob or folder to take a split or slice of."""
    config: Text | None = None
    """The dataset's configuration."""
    split: Text = "train"
    """Split or slice, such as `"train[:20000]"`."""
    revision: Text | None = None
    """Branch, tag or commit."""


def _source_kind(value: Any) -> str:
    if isinstance(value, dict | HubSource):
        return "<hub>"
    return "<fraction>" if isinstance(value, int | float) else "<path>"


_Hub = Annotated[HubSource, Tag("<hub>")]
_Path = Annotated[Text, Tag("<path>")]
Source = Annotated[_Hub | _Path, Discriminator(lambda value: _source_kind(value).replace("fraction", "path"))]
Sources = Annotated[
    Annotated[Source, Tag("<one>")] | Annotated[list[Source], Field(min_length=1), Tag("<list>")],
    Discriminator(lambda value: "<list>" if isinstance(value, list) else "<one>"),
]
HeldOut = Annotated[_Hub | _Path | Annotated[Number, Field(gt=0, lt=1), Tag("<fraction>")], Discriminator(_source_kind)]
Role = Literal[
    "text", "prompt", "completion", "messages", "instruction", "input", "output", "history", "system", "tools", "keep",
    "chosen", "rejected", "text_pair", "label",
]  # fmt: skip
TemplateRole = Literal["text", "prompt", "completion", "chosen", "rejected", "text_pair", "label"]
_FORMATS = tuple(dict.fromkeys(name for names in FORMATS.values() for name in names))


def _codec(name: str) -> str:
    try:
        b"a".decode("utf-8" if name == "auto" else name, "replace")
    except (LookupError, UnicodeError):
        raise ValueError("must be auto or a codec's name, such as utf-8 or cp1250") from None
    return name


class Data(Section):
    train: Sources
    """A file, a glob, a folder, or `{hub: ID, config: NAME, split: "train[:20000]"}`. A list of them is their union."""
    eval: HeldOut | None = "auto"
    """One source, or the fraction of `train` to hold out. Equal prompts stay on one side. `auto` holds out a tenth:
    at least 100 rows or a fifth, whichever is fewer, and at most 1,000. `null` is refused, since trials are ranked
    on these rows."""
    test: HeldOut | None = "auto"
    """As `eval`, but nothing is chosen by it: the winner and the untuned model are scored on it at the end. From
    1,000 rows on, `auto` holds out a twentieth, and at most 500. `null` is none."""
    format: Literal[("auto", *_FORMATS)] = "auto"  # type: ignore[valid-type]
    """The rows' format. `auto` detects it, and puts prompts and their answers in the chat template if the model has
    one. `chat` always does so, and the others never do. `bare` detects the format as `auto` does."""
    columns: dict[Role, Text] = Field(default={})
    """Which column plays which role, such as `{prompt: mr, completion: ref}`."""
    template: dict[TemplateRole, Text] | None = None
    """Jinja over a row's columns, such as `{prompt: "{{ task }}: {{ source }}", completion: "{{ target }}"}`."""
    system: Text | None = None
    """A system prompt for the rows that have none."""
    encoding: Annotated[Text, AfterValidator(_codec)] = "auto"
    """Of the text files. `auto` detects it, and shows any result but UTF-8. Or a codec's name, such as `cp1250`."""
    loss_on: Literal["auto", "completion", "all"] = "auto"
    """`auto` is `all` for text, else `completion`: in a chat, every assistant turn and its end token."""
    add_special_tokens: AutoSwitch = "auto"
    """`auto` adds BOS and EOS where the text lacks them; `true` always adds them; `false` never does."""
    max_length: Annotated[
        Literal["auto"] | Annotated[Whole, Field(ge=2)], either("auto or a number of tokens, at least 2")
    ] = "auto"
    """Tokens in an example. For a preference pair or an encoder-decoder, on each side. `auto` is the model's own
    context."""
    max_prompt_length: Count | None = None
    """Tokens in a prompt."""
    max_completion_length: Count | None = None
    """Tokens in a completion, with its EOS."""
    too_long: Literal["auto", "truncate", "drop", "split", "error"] = "auto"
    """`auto` [cuts no answer](data.md#length). `truncate` cuts the end and then adds no EOS.
    `split` is for text only."""
    overlap: Literal["drop", "keep"] = "drop"
    """What becomes of training examples whose prompt is also in `eval` or `test`. Either way they are counted."""
    max_train_examples: Count | None = None
    """Train on a seeded sample of this size."""
    max_eval_examples: Count | None = None
    """Evaluate on a seeded sample of this size."""

    def sources(self, split: str) -> list[str | HubSource]:
        """Empty for a split that is a share of `train`, or is not asked for."""
        given = getattr(self, split)
        if given is None or split in self.shares:
            return []
        return given if isinstance(given, list) else [given]

    @property
    def shares(self) -> dict[str, float | str]:
        """The splits that are held out of `train`, each with its fraction or `auto`."""
        held_out = {"eval": self.eval, "test": self.test}
        return {name: given for name, given in held_out.items() if isinstance(given, float) or given == "auto"}


def _pattern(value: str | list[str]) -> str | list[str]:
    if isinstance(value, str):
        try:
            re.compile(value)
        except re.error as error:
            raise ValueError(f"must be a list of names or a regular expression ({error})") from None
    return value


def names_or_pattern(target_modules: str | list[str]) -> str | list[str]:
    """A bare name stands for a list of one. Any other text is `all-linear` or a regular expression."""
    if target_modules == ["all-linear"]:
        return "all-linear"
    return [target_modules] if isinstance(target_modules, str) and target_modules.isidentifier() else target_modules


def target_patterns(wanted: str | list[str]) -> dict[str, str]:
    """For each entry of `target_modules`, the regular expression that its layers' paths match."""
    if isinstance(wanted := names_or_pattern(wanted), str):
        return {wanted: ".*" if wanted == "all-linear" else wanted}
    return {name: rf"(.*\.)?{re.escape(name)}" for name in wanted}


def alpha_of(lora_alpha: float | str, rank: int) -> float:
    return float(lora_alpha[:-1] or 1) * rank if isinstance(lora_alpha, str) else lora_alpha


class Train(Section):
    objective: Literal[tuple(OBJECTIVES)] = SFT.name  # type: ignore[valid-type]
    """What the model is [trained for](objectives.md). It cannot be searched."""
    method: Literal["lora", "full"] = "lora"
    """Train adapters, or every weight."""
    learning_rate: Positive = 3e-4
    """The schedule's peak. For full tuning the default is a tenth of this, and [each objective](objectives.md) has
    its own."""
    weight_decay: Annotated[Number, Field(ge=0)] = 0.0
    """Not applied to biases and norms."""
    batch_size: Count = 16
    """Examples in one optimiser step, over all ranks."""
    epochs: Positive = 1.0
    """May be fractional."""
    max_steps: Count | None = None
    """Optimiser steps, in place of `epochs`."""
    lora_r: Count = 16
    """The adapters' rank."""
    lora_alpha: Annotated[
        Count | Positive | Annotated[str, Field(pattern=r"^(\d*\.?\d*[1-9]\d*\.?\d*)?r$")],
        either("a positive number, or a multiple of the rank such as 2r"),
    ] = 32
    """A number, or tied to the rank: `2r`."""
    lora_dropout: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    """Dropout on the adapters' input."""
    target_modules: Annotated[
        Text | Annotated[list[Text], Field(min_length=1)],
        either("all-linear, a list of names, or a regular expression"),
        AfterValidator(_pattern),
    ] = "all-linear"
    """`all-linear`, a list of names, or a regular expression that matches whole module paths."""
    modules_to_save: Texts = Field(default=[])
    """Layers that train whole beside the adapters, such as `[embed_tokens, lm_head]`. They are not quantised."""
    use_rslora: bool = False
    """Scale by alpha over the square root of the rank."""
    use_dora: bool = False
    """Learn each weight's magnitude apart from its direction."""
    optimizer: Literal[
        "adamw_torch_fused", "adamw_torch", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit", "adafactor", "sgd"
    ] = "adamw_torch_fused"
    """As transformers names it. Sharded strategies take only the first two."""
    lr_scheduler: Literal["cosine", "linear", "constant", "constant_with_warmup", "inverse_sqrt"] = "cosine"
    """As transformers names it. `constant` has no warm-up."""
    warmup_ratio: Annotated[Number, Field(ge=0, lt=1)] = 0.05
    """The share of the steps that warm up, rounded up, but never all of them."""
    max_grad_norm: Annotated[Number, Field(ge=0)] = 1.0
    """0 turns clipping off."""
    neftune_noise_alpha: Annotated[Number, Field(ge=0)] | None = None
    """NEFTune's noise on the embeddings, such as 5. Its size depends on a padded batch's length, so such a trial is
    not packed, and its weights depend on the layout."""
    beta: Positive = 0.1
    """For `dpo`, how closely to keep to the untuned model. For `orpo`, the weight of the odds ratio."""
    dpo_loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """As TRL names it."""

    @property
    def task(self) -> TrainingObjective:
        return OBJECTIVES[self.objective]

    def epochs_of(self, examples: int) -> float:
        return self.max_steps / math.ceil(examples / self.batch_size) if self.max_steps else self.epochs

    def in_effect(self) -> dict[str, Any]:
        unused = {*OWN_SETTINGS, *(LORA_SETTINGS if self.method == "full" else ())} - {*self.task.settings}
        return self.model_dump(exclude=unused)

    @property
    def alpha(self) -> float:
        return alpha_of(self.lora_alpha, self.lora_r)


def _expression(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    return text


def _own_set(value: Any) -> Any:
    if isinstance(value, int | float):
        raise ValueError("must be a file, a folder or a Hub dataset")
    return value


class Measure(Section):
    kind: Literal[KINDS] | None = None  # type: ignore[valid-type]
    """The built-in metric, if the name is your own: see [Metrics](metrics.md)."""
    extract: Annotated[Text, AfterValidator(_expression)] | None = None
    """A regular expression. Only its last match, or that match's group, is compared, in answer and reference."""
    scorer: Annotated[str, Field(pattern=r"^.+:\w+$"), either("file.py:function or module:function")] | None = None
    """Your own function, as `file.py:function` or `module:function`."""
    timeout: Duration = Field(default=600.0, examples=["10m"])
    """For one call of the scorer."""
    direction: Literal["minimize", "maximize"] | None = None
    """`minimize` or `maximize`. A scorer that ranks the trials needs one."""
    data: Annotated[Source, BeforeValidator(_own_set)] | None = None
    """For `loss`: a file, a glob, a folder or a Hub dataset."""

    @property
    def needs(self) -> str:
        return METRICS[self.kind].needs if self.kind else "answers"

    def scorer_from(self, folder: Path) -> str | None:
        """With a file's whole path."""
        where, _, function = (self.scorer or "").rpartition(":")
        return f"{folder / Path(where).expanduser()}:{function}" if where.endswith(".py") else self.scorer


class Generation(Section):
    max_new_tokens: Annotated[Literal["auto"] | Count, either("auto or a number of tokens")] = "auto"
    """The longest generated answer. `auto` is one and a half times the longest reference, and at least 128. Decoding
    is greedy."""
    max_examples: Count = 256
    """How many eval examples are answered for the metrics on generated text."""
    samples: Annotated[Whole, Field(ge=0)] = 8
    """Without such a metric, how many the untuned model and each complete trial answer, for `sweeper samples`."""


_ByClass = Annotated[ByClass, Tag("<class>")]
_NAME_OR_CLASS = Discriminator(lambda value: "<class>" if isinstance(value, dict) else "<name>")
Sampler = Annotated[
    Annotated[Literal["auto", "tpe", "random", "grid", "gp", "qmc"], Tag("<name>")] | _ByClass, _NAME_OR_CLASS
]
Pruner = Annotated[
    Annotated[Literal["auto", "median", "halving", "hyperband", "none"], Tag("<name>")] | _ByClass, _NAME_OR_CLASS
]


class Sweep(Section):
    budget: Budget | None = None
    """The study's total of training: a number of full trials' worth, or device time such as `12h`."""
    trials: Count = 24
    """The study's total, not this run's. A smaller space ends once every point was tried. Beside a `budget`, it
    counts only if it is written."""
    metric: Text = SFT.default_metric
    """What ranks the trials: a [built-in metric](metrics.md), a name under `metrics`, or one that your script
    reports. For `dpo` and `orpo` the default is `preference_accuracy`, and where the model is searched,
    `bits_per_byte`. A list is [several objectives](variants.md#several-objectives), of which the first names the
    winner."""
    other_metrics: dict[Text, Literal["auto", "minimize", "maximize"]] = Field(default={})
    """The objectives after the first, with their directions. A list under `metric` fills it in."""
    limits: dict[Text, Limit] = Field(default={})
    """By metric, such as `{general_loss: {max: +2%}}`. A trial that is [past one](variants.md#limits) cannot win."""
    direction: Literal["auto", "minimize", "maximize"] = "auto"
    """`auto` is the metric's own. For a script's, it goes by the name. For several objectives, it may be a list."""
    sampler: Sampler = "auto"
    """What to try next: `auto`, `tpe`, `random`, `grid`, `gp`, `qmc`, or any Optuna sampler as `{class, args}`."""
    pruner: Pruner = "auto"
    """What to stop early: `auto`, `median`, `halving`, `hyperband`, `none`, or any Optuna pruner as `{class, args}`."""
    learn_from: Texts = Field(default=[])
    """Earlier studies of this store, which guide `auto`. Their scores may be on another scale."""
    evaluate_at: Annotated[Fractions, AfterValidator(lambda at: sorted({*at, 1.0}))] = Field(
        default=[0.125, 0.25, 0.5, 1.0]
    )
    """The fractions of its examples at which a trial is evaluated. The end always is."""
    select: Literal["best", "last"] = "best"
    """Which evaluation gives a complete trial its score and weights. `best` is the best within `limits`."""
    generation: Generation = Generation()
    """For the metrics on generated text, and for `sweeper samples`."""
    start_from: list[dict[str, Any]] = Field(default=[])
    """Points to try first. Names left out are sampled."""
    first_is_reference: bool = False
    """The first of those is what you use today. It is never pruned, and `best` gives the winner's gain over it."""
    keep_top: Annotated[Whole, Field(ge=0)] = 3
    """How many complete trials keep their weights on disk."""
    keep_parked: Annotated[Whole, Field(ge=0)] = 16
    """How many trials may be parked at once, each with its checkpoint on disk. With 0, a trial that stops is pruned."""
    checkpoint_every: Duration = Field(default=600.0, examples=["10m"])
    """How much training a kill can cost. Slow checkpoints are spaced out to a twentieth of the time. Durations
    are written `90s`, `20m`, `12h`."""
    timeout: Duration | None = None
    """Pause the study after this long in one run."""
    trial_timeout: Duration | None = None
    """Stop a trial after this long. Work that a kill or a pause made it do again is counted once."""
    stall_timeout: Duration | None = Field(default=1800.0, examples=["30m"])
    """Fail a trial that neither reports nor prints for this long."""


def _distinct(devices: Any) -> Any:
    if isinstance(devices, list) and len(set(devices)) < len(devices):
        raise ValueError("names a GPU twice")
    return devices


def _one_line(text: str) -> str:
    if re.search(r'[\x00-\x1f"\\]', text):
        raise ValueError("goes on an #SBATCH line, so it cannot hold a line break, a double quote or a backslash")
    return text


def _time_limit(text: str) -> str:
    if re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
        return text
    try:
        return str(math.ceil(TypeAdapter(Duration).validate_python(text) / 60))
    except ValueError:
        raise ValueError("must be a time such as 12h, 12:00:00 or 2-00:00:00") from None


_Line = Annotated[Text, AfterValidator(_one_line)]
_Option = Annotated[_Line, Field(pattern=r"^-[-\w]"), either("one option on one line, such as --qos=long")]


class Slurm(Section):
    nodes: Count = 1
    """Nodes in the allocation."""
    gpus_per_node: Annotated[Whole, Field(ge=0)] = 1
    """0 asks for none. A GPU option in `sbatch_args` replaces it."""
    time: Annotated[str, AfterValidator(_time_limit)] = "12:00:00"
    """Each run's limit, as Slurm writes it or as `12h`. The job requeues itself."""
    partition: _Line | None = None
    """The cluster's default, if left out."""
    account: _Line | None = None
    """The account to charge."""
    setup: Texts = Field(default=[])
    """Shell lines that run first, such as `module load cuda`. They are copied as they are."""
    sbatch_args: list[_Option] = Field(default=[])
    """More options, such as `--qos=long`. They come last, so they win."""


class Resources(Section):
    devices: Annotated[
        Annotated[str, Field(pattern=r"^(auto|gpu|cpu(:[1-9]\d*)?)$")]
        | Annotated[list[Annotated[Whole, Field(ge=0)]], Field(min_length=1)],
        either("auto, gpu, cpu, cpu:N, or a list of GPU numbers such as [0, 1]"),
        AfterValidator(_distinct),
    ] = "auto"
    """`auto` is every visible GPU, else the CPU. `gpu` insists on GPUs. `[0, 1, 4]` counts among the visible ones.
    `cpu:2` is two CPU ranks."""
    devices_per_trial: Annotated[Count | Literal["all"], either("a number of devices, or all")] = 1
    """A number, or `all`. Trials run side by side on disjoint devices."""
    strategy: Literal[tuple(STRATEGIES)] = "ddp"  # type: ignore[valid-type]
    """How a trial's devices share the model."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """What moves to host memory: `optimizer` with ZeRO, `all` with `zero3` or `fsdp`."""
    launch_config: Text | None = None
    """An accelerate YAML or DeepSpeed JSON file. It gives `strategy` and `offload`, never hyperparameters."""
    micro_batch_size: Annotated[Literal["auto"] | Count, either("auto or a number of examples")] = "auto"
    """The most examples in one forward pass on one rank. `auto` starts from an estimate, and halves it when
    memory runs out."""
    activation_checkpointing: AutoSwitch = "auto"
    """`auto` turns it on only when a micro-batch of one does not fit, or by the estimate would not."""
    packing: AutoSwitch = "auto"
    """Lay a micro-batch's examples end to end instead of padding them, with a beginning that they share only once.
    Changes speed, never the score. `auto` packs the batches that gain."""
    reuse_workers: AutoSwitch = "auto"
    """Keep the base model loaded between trials. `auto` does so for LoRA under `ddp` or `layers`."""
    max_memory: Size | None = None
    """Per device, such as `40GiB`. On the CPU, each rank's resident memory."""
    profiler: bool = False
    """Write a torch profiler trace of a few steps into each trial's folder."""
    slurm: Slurm | None = None
    """The allocation that `sweeper submit` asks for."""

    @property
    def wants_cpu(self) -> bool:
        return str(self.devices).startswith("cpu")

    @property
    def parallelism(self) -> Strategy:
        return STRATEGIES[self.strategy]


class Wandb(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """`auto` is online with a key and a server, else offline. W&B's own switches, `$WANDB_MODE` and the settings
    file that `wandb offline` and `wandb disabled` write, [always hold](wandb.md)."""
    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$"), either("a name without / \\ # ? % or :")] = "sweeper"
    """The W&B project. A study is a group in it."""
    entity: Text | None = None
    """The W&B team or user."""
    tags: Annotated[Texts, AfterValidator(lambda tags: [tag[:64] for tag in tags])] = Field(default=[])
    """Added to every run."""
    answers: bool = False
    """Publish the table of answers, which holds eval prompts and their references."""


def _study_name(name: str) -> str:
    letters = "".join("a" if unicodedata.category(each) in ("Mn", "Mc", "Cf") else each for each in name)  # as in Hindi
    if not re.fullmatch(r"\w[\w .,+=@()-]{0,119}", letters) or len(name.encode()) > 255:
        raise ValueError("names a folder, so it must be letters, digits, spaces and . _ - only")
    return name


def _argument_list(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError("runs without a shell, so it must be a list such as [python, train.py]")
    return value


_SECTIONS: dict[str, type[Section]] = {"model": Model, "data": Data, "train": Train}


class Spec(Section):
    study: Annotated[str, AfterValidator(_study_name)] = Field(examples=["the file's stem"])
    """The study's name."""
    output_dir: Text = "sweeps"
    """A study lives in `<output_dir>/<study>/`."""
    storage: Text | None = Field(default=None, exclude=True, repr=False)  # never dumped: it may hold a password
    """Any SQLAlchemy URL. Defaults to SQLite in `<output_dir>/sweeper.db`."""
    seed: Annotated[Whole, Field(ge=0, lt=2**32)] = 42
    """Seeds the split, the order of examples, the adapters and the sampler."""
    command: Annotated[list[str], Field(min_length=1), BeforeValidator(_argument_list)] | None = None
    """Your own script, in place of `model`, `data` and `train`. `{name}` stands for a searched value,
    `{trial}` for the trial's number and `{trial_dir}` for its folder."""
    resumable: bool = False
    """The script goes on from what it saved in `sweeper.checkpoint_dir()`, so it can be parked and paused."""
    model: Model | None = None
    data: Data | None = None
    train: Train = Train()
    search: Search = Field(default={})
    """For each searched name, a list of choices or `{low, high}` with `log` or `step`. A name is a `train` setting,
    a dotted one of `model` or `data`, or your own for [a `one_of`](variants.md). Without it, the study is one trial."""
    metrics: dict[str, Measure] = Field(default={})
    """More to compute at every evaluation, by name, such as `{chrf: {}}`."""
    sweep: Sweep = Sweep()
    resources: Resources = Resources()
    wandb: Wandb = Wandb()

    @property
    def folder(self) -> Path:
        return Path(self.output_dir) / self.study

    @property
    def objective(self) -> Objective:
        return Objective(self.sweep.metric, self.sweep.direction)

    @property
    def objectives(self) -> list[Objective]:
        return [self.objective, *(Objective(*each) for each in self.sweep.other_metrics.items())]

    @property
    def variants(self) -> list[Variant]:
        return variants_of(self.search, self.kind.knows_training, self.train.method)

    @property
    def has_variants(self) -> bool:
        return any(apart(self.search, self.kind.knows_training, name) for name in self.search)

    @property
    def space(self) -> Space:
        return union(self.variants)

    @property
    def points(self) -> float:
        return sum(space_size(variant.space) for variant in self.variants)

    def variant_key(self, params: Mapping[str, Any]) -> str:
        is_built_in = self.kind.knows_training
        return key_of({name: value for name, value in params.items() if apart(self.search, is_built_in, name)})

    def of(self, variant: Variant) -> "Spec":
        """The study as if it had only that variant."""
        if not (variant.values and self.kind.knows_training):
            return self.with_settings({"search": variant.space})
        sections = self.model_dump(include={"model", "data", "train"})
        for name, value in variant.values.items():
            section, _, setting = name.rpartition(".")
            if section or name in Train.model_fields:
                sections[section or "train"][setting] = value
        method = sections["train"]["method"]
        if "method" in variant.values:
            sections["train"]["learning_rate"] = self.train.task.learning_rate(method)
        if method == "full":
            sections["train"] = {name: value for name, value in sections["train"].items() if name not in LORA_SETTINGS}
        if sections["model"]["quantization"] == "auto":
            sections["model"]["quantization"] = "nf4" if method == "lora" else "none"
        own = {name: kind.model_validate(sections[name]) for name, kind in _SECTIONS.items()}
        search = {name: each for name, each in variant.space.items() if name not in variant.values}
        return self.with_settings(own | {"search": search, "sweep.start_from": [], "sweep.first_is_reference": False})

    @property
    def measures(self) -> dict[str, Measure]:
        """All that is computed beside the eval set's loss, each with its `kind` or its `scorer`."""
        if not self.kind.knows_training:
            return {}
        named, sweep = dict.fromkeys(self.train.task.metrics, Measure()) | self.metrics, self.sweep
        for metric in (sweep.metric, *sweep.other_metrics, *sweep.limits):
            if metric not in (*named, *LOSS_METRICS):
                named = dict.fromkeys(REPORTED_TOGETHER if metric in REPORTED_TOGETHER else [metric], Measure()) | named
        kinds = {name: None if each.scorer else each.kind or name for name, each in named.items()}
        return {name: each.model_copy(update={"kind": kinds[name]}) for name, each in named.items()}

    def measures_of(self, needs: str) -> dict[str, Measure]:
        return {name: measure for name, measure in self.measures.items() if measure.needs == needs}

    @property
    def most_answers(self) -> int:
        """How many questions a model is asked."""
        limits, task = self.sweep.generation, self.train.task
        if self.measures_of("answers") or task.rows == "labels":  # a prediction costs nothing more
            return limits.max_examples
        return limits.samples if self.kind.knows_training and not task.has_head else 0

    @property
    def kind(self) -> TrialKind:
        return BUILT_IN if self.command is None else RESUMABLE_SCRIPT if self.resumable else SCRIPT

    @property
    def most_trials(self) -> float:
        """Infinite where the budget alone decides."""
        is_open = self.sweep.budget is not None and "trials" not in self.sweep.model_fields_set
        return min(math.inf if is_open else self.sweep.trials, self.points)

    def with_settings(self, changes: Mapping[str, Any]) -> "Spec":
        """The study's spec with other values, by dotted name. For one trial's values, see `TrialSettings`."""
        spec = self
        for name, value in changes.items():
            spec = spec.with_value(name, value)
        return spec

    def train_with(self, params: Mapping[str, Any]) -> Train:
        """One trial's hyperparameters."""
        own = {name: value for name, value in params.items() if name in Train.model_fields}
        return Train.model_validate(self.train.model_dump() | own)

    def built_in(self) -> tuple[Model, Data]:
        """The sections that every spec without a `command` has."""
        assert self.model is not None and self.data is not None
        return self.model, self.data
