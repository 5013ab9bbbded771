"""The `sweep` section: what ranks the trials, and how the search spends its budget."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Discriminator, Field, Tag

from sweeper.spec.budget import Budget
from sweeper.spec.classes import ByClass
from sweeper.spec.limits import Limit
from sweeper.spec.objectives import SFT
from sweeper.spec.values import Count, Duration, Fractions, Section, Text, Texts, Whole, either


class Generation(Section):
    max_new_tokens: Annotated[Literal["auto"] | Count, either("auto or a number of tokens")] = "auto"
    """The longest generated answer. `auto` is one and a half times the longest reference, and at least 128, or for
    `grpo` 512. Decoding is greedy. It also bounds the answers that `grpo` samples."""
    max_examples: Count = 256
    """How many eval examples are answered for the metrics on generated text."""
    samples: Annotated[Whole, Field(ge=0)] = 8
    """Without such a metric, how many the untuned model and each complete trial answer, for `sweeper samples`."""
    probe_prompts: Annotated[Whole, Field(ge=0)] = 32
    """For `grpo`, on how many prompts at most the untuned model must [show that it can learn](grpo.md#the-probe),
    before the first trial. 0 skips that check."""


_ByClass = Annotated[ByClass, Tag("<class>")]
_NAME_OR_CLASS = Discriminator(lambda value: "<class>" if isinstance(value, dict) else "<name>")
Sampler = Annotated[
    Annotated[Literal["auto", "tpe", "random", "grid", "gp", "qmc"], Tag("<name>")] | _ByClass, _NAME_OR_CLASS
]
Pruner = Annotated[
    Annotated[Literal["auto", "median", "halving", "hyperband", "none"], Tag("<name>")] | _ByClass, _NAME_OR_CLASS
]


def _with_the_end(fractions: list[float]) -> list[float]:
    return sorted({*fractions, 1.0})


class Sweep(Section):
    budget: Budget | None = None
    """The study's total of training: a number of full trials' worth, or device time such as `12h`."""
    trials: Count = 24
    """The number of trials in the whole study, not in this run. A smaller space ends once every point was tried.
    Beside a `budget`, it counts only if it is written."""
    metric: Text = SFT.default_metric
    """What ranks the trials: a [built-in metric](metrics.md), a name under `metrics`, or one that your script
    reports. For `dpo` and `orpo` the default is `preference_accuracy`, for `grpo` it is `reward`, with class weights
    `macro_f1`, and where a language model is searched, `bits_per_byte`. A list is
    [several objectives](variants.md#several-objectives), of which the first names the winner."""
    other_metrics: dict[Text, Literal["auto", "minimize", "maximize"]] = Field(default={})
    """The objectives after the first, with their directions. A list under `metric` fills it in."""
    limits: dict[Text, Limit] = Field(default={})
    """Constraints by metric, such as `{general_loss: {max: +2%}}`. A trial that is [past one](variants.md#limits)
    cannot win."""
    direction: Literal["auto", "minimize", "maximize"] = "auto"
    """Which way the metric is better. `auto` is the metric's own. For a script's, it goes by the name. For several
    objectives, it may be a list."""
    sampler: Sampler = "auto"
    """The search algorithm, which picks the next hyperparameters: `auto`, `tpe`, `random`, `grid`, `gp`, `qmc`, or
    any Optuna sampler as `{class, args}`."""
    pruner: Pruner = "auto"
    """The early stopping of trials: `auto`, `median`, `halving`, `hyperband`, `none`, or any Optuna pruner as
    `{class, args}`."""
    learn_from: Texts = Field(default=[])
    """Earlier studies of this store, which warm-start `auto`. Their scores may be on another scale."""
    evaluate_at: Annotated[Fractions, AfterValidator(_with_the_end)] = Field(default=[0.125, 0.25, 0.5, 1.0])
    """The fractions of its examples at which a trial is evaluated. The end always is."""
    select: Literal["best", "last"] = "best"
    """Which evaluation gives a complete trial its score and weights. `best` is the best within `limits`."""
    generation: Generation = Generation()
    """For the metrics on generated text, and for `sweeper samples`."""
    start_from: list[dict[str, Any]] = Field(default=[])
    """Sets of hyperparameters to try first. Names left out are sampled."""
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
    """Stop a trial after this long. Work that a kill or a pause made it do again is counted once, and of a shared
    GPU's time only the trial's share."""
    stall_timeout: Duration | None = Field(default=1800.0, examples=["30m"])
    """Fail a trial that neither reports nor prints for this long."""
