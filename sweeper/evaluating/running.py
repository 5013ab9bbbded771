"""Runs one model over the rows, on all the devices, and returns what it gave for each row."""

import sys
from dataclasses import dataclass
from pathlib import Path

from sweeper import launchers
from sweeper.data.questions import most_new_tokens
from sweeper.driver.kinds import ReadyVariant
from sweeper.driver.kinds.built_in import BuiltInSetup
from sweeper.driver.tools import run_tool
from sweeper.evaluating.rows import TargetRows
from sweeper.evaluating.targets import Target
from sweeper.exporting.gguf.programs import LlamaCpp
from sweeper.exporting.gguf.served_model import ServedModel, context_for
from sweeper.exporting.gguf.server import serving
from sweeper.launchers.devices import Slot
from sweeper.models import model_files
from sweeper.protocol.examples import Examples
from sweeper.protocol.messages import PAIR_LOSSES, ScoringTask
from sweeper.spec.settings import Resources, Spec
from sweeper.spec.settings.sweep import Generation, Sweep
from sweeper.spec.variants import PLAIN_KEY
from sweeper.wording import ProgressLines, Say

_SHARE_FOR_WEIGHTS = 0.7  # of a GPU's memory


def all_devices(spec: Spec, say: Say) -> Slot:
    """Returns one slot with every device that the spec allows."""
    resources = Resources.model_validate({"devices": spec.resources.devices, "devices_per_trial": "all"})
    (slot,), warnings = launchers.active().find_slots(resources, True)
    for line in warnings:
        say(line)
    return slot


@dataclass(frozen=True, kw_only=True)
class Runner:
    slot: Slot
    scratch: Path
    llama_cpp: LlamaCpp | None  # if a target is a GGUF file
    with_answers: bool
    say: Say

    def untuned(self, rows: TargetRows) -> Examples:
        task = ScoringTask(weights=None, split="eval", with_answers=self.with_answers)
        return _by_row(rows, self._in_tool(rows, task))

    def tuned(self, rows: TargetRows) -> Examples:
        target = rows.target
        if target.is_gguf:
            return _by_row(rows, self._in_server(rows))
        task = ScoringTask(
            weights=str(target.weights),
            split="eval",
            dtype=target.merged_dtype,
            is_merged=target.merged_dtype is not None,
            with_answers=self.with_answers,
        )
        return _by_row(rows, self._in_tool(rows, task))

    def _in_tool(self, rows: TargetRows, task: ScoringTask) -> Examples:
        target = rows.target
        spec = self._spec_for_tool(target, task.with_answers)
        variant = ReadyVariant(
            key=PLAIN_KEY,
            label=target.name,
            spec=spec,
            model_path=target.base.path,
            model_commit=target.base.commit,
            data_path=rows.tokens.path,
            data_digest="",
            hidden_size=target.base.hidden_size,
            examples=0,
            longest=0,
        )
        slot = self.slot if self._fits_each_device(target) else self.slot.alone()
        setup = BuiltInSetup(spec, target.workdir, [slot], variants={PLAIN_KEY: variant})
        return run_tool(setup, PLAIN_KEY, task, slot, self.say).scored().examples

    def _spec_for_tool(self, target: Target, with_answers: bool) -> Spec:
        """Returns settings under which every row is answered, no scorer runs, and nothing is written to the study."""
        spec = target.spec
        generation = Generation(
            max_new_tokens=spec.sweep.generation.max_new_tokens,
            max_examples=sys.maxsize,
            samples=sys.maxsize if with_answers else 0,
        )
        return spec.with_settings(
            {
                "output_dir": str(self.scratch),
                "search": {},
                "metrics": {},
                "train.rewards": {},
                "sweep": Sweep(direction="minimize", generation=generation),
                "resources": Resources(max_memory=spec.resources.max_memory),
            }
        )

    def _fits_each_device(self, target: Target) -> bool:
        """Tells whether each rank can hold the model. If not, one process spreads its layers over a node's GPUs."""
        if not self.slot.gpus:
            return True
        strategy = target.spec.resources.parallelism
        if strategy.shards_weights or strategy.splits_layers:
            return False
        weight_bytes = sum(file.stat().st_size for file in target.weights.glob("model*.safetensors"))
        return weight_bytes <= _SHARE_FOR_WEIGHTS * min(gpu.memory_bytes for gpu in self.slot.gpus)

    def _in_server(self, rows: TargetRows) -> Examples:
        assert self.llama_cpp is not None
        spec = rows.target.spec
        split = rows.tokens.split("eval")
        pair_losses = []
        if split.has_pairs:
            pair_losses = self._in_tool(rows, ScoringTask(weights=None, split="eval")).counts[PAIR_LOSSES]
        questions = rows.questions_as_asked if self.with_answers else []
        most_tokens = most_new_tokens(spec.sweep.generation.max_new_tokens, split, questions)
        tokenizer = model_files.read_tokenizer(rows.tokens.tokenizer, spec.built_in()[0])
        context = context_for(split, most_tokens)
        file = rows.target.weights
        end_token = tokenizer.eos_token_id
        with serving(self.llama_cpp, file, self.slot.alone(), context=context, end_token=end_token) as server:
            model = ServedModel(server, rows.tokens, split, tokenizer, ProgressLines(self.say))
            return model.with_answers(model.losses(range(len(split)), pair_losses), questions, most_tokens)


def _by_row(rows: TargetRows, examples: Examples) -> Examples:
    """Returns the results with one entry for each row, in the file's order, so that any two models' line up."""
    answers = []
    completions = []
    cut = []
    if examples.answers:
        places = rows.first_question_of_each_row
        answers = [examples.answers[place] for place in places]
        completions = [examples.completions[place] for place in places if examples.completions]
        cut_places = set(examples.cut)
        cut = [row for row, place in enumerate(places) if place in cut_places]
    return Examples(
        losses=rows.summed_by_row(examples.losses),
        answers=answers,
        cut=cut,
        completions=completions,
        scores={name: rows.summed_by_row(scores) for name, scores in examples.scores.items()},
        counts={name: rows.summed_by_row(counts) for name, counts in examples.counts.items()},
    )
