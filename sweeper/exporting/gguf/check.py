"""Checks a GGUF file in llama-server itself: its prompts' tokens, its stops, and how much of the gain it has kept."""

import math
from dataclasses import dataclass
from pathlib import Path

from sweeper.data.chat import templates
from sweeper.data.chat.contents import Message
from sweeper.data.prepared import Prepared
from sweeper.driver.tools import run_tool
from sweeper.errors import RunError
from sweeper.exporting.gguf import quantizations
from sweeper.exporting.gguf.conversion import INSTEAD
from sweeper.exporting.gguf.programs import LlamaCpp
from sweeper.exporting.gguf.prompts import TokenRules
from sweeper.exporting.gguf.sample import Sample
from sweeper.exporting.gguf.served_model import ServedModel, context_for
from sweeper.exporting.gguf.server import Server, serving
from sweeper.exporting.guard import GainGuard
from sweeper.exporting.interface import Request, Served
from sweeper.metrics.scoring import Scoring, with_rows
from sweeper.protocol.examples import Examples, Scored
from sweeper.protocol.messages import PAIR_LOSSES, ScoringTask
from sweeper.results.held_out import objective_on_test
from sweeper.wording import ProgressLines

_MOST_PROMPTS = 256
_FEW = 0.05  # of the prompts may have other tokens, as for a rare character. So many answers may run on, by chance.
_PATIENCE = 2  # times the study's limit, after which an answer is taken never to stop


@dataclass(frozen=True, kw_only=True)
class Check:
    request: Request
    prepared: Prepared
    rules: TokenRules
    chats: list[tuple[list[Message], list[Message]]]  # what a client sends, and how training put the same
    dtype: str  # of the weights that were converted

    def run(self, llama_cpp: LlamaCpp, file: Path) -> Served:
        """Returns what the file scored, or raises if it is not the model that was trained."""
        sample = Sample.of(self.request.choice, self.prepared)
        pair_losses = self._untuned_pair_losses(sample)
        prompts = [question.prompt for question in self.prepared.questions(sample.split.name, _MOST_PROMPTS)]
        slot = self.request.set_up().slots[0].alone()
        context = context_for(sample.split, _PATIENCE * sample.most_new_tokens)
        with serving(llama_cpp, file, slot, context=context, end_token=self.rules.stop_tokens[0]) as server:
            self._check_template(server)
            same_prompts = self._count_same_prompts(server, prompts)
            self._check_stop_tokens(server)
            progress = ProgressLines(self.request.say)
            model = ServedModel(server, self.prepared, sample.split, self.rules.tokenizer, progress)
            examples = model.losses(sample.rows, pair_losses)
            examples = model.with_answers(examples, sample.questions, sample.most_new_tokens)
            self._check_answers_stop(model, sample, examples)
        scored = sample.scored(self._with_answer_scores(sample, examples))
        tuned = sample.tuned()
        self._check_gain(sample, scored)
        same_answers = zip(examples.answers, tuned.examples.answers, strict=True)
        return Served(
            file=file.name,
            quantization=self.request.options.quantization,
            split=sample.split.name,
            scored=scored,
            tuned=tuned,
            untuned=sample.untuned_scores(),
            questions=sample.questions,
            same_answers=sum(served == trained for served, trained in same_answers),
            prompts=len(prompts),
            same_prompts=same_prompts,
        )

    def _untuned_pair_losses(self, sample: Sample) -> list[list[float]]:
        if not sample.split.has_pairs:
            return []
        task = ScoringTask(weights=None, split=sample.split.name)
        evaluation = run_tool(self.request.set_up(), self.request.choice.variant.key, task)
        return evaluation.scored().examples.counts[PAIR_LOSSES]

    # Tokens

    def _check_template(self, server: Server) -> None:
        for sent, trained in self.chats:
            trained_ids = self.rules.trained_ids(templates.render(self.rules.tokenizer, trained, prompt=True))
            served_ids = server.tokenize(server.chat_prompt(sent))
            if served_ids != trained_ids:
                raise self._other_tokens("a question in the chat template", served_ids, trained_ids)

    def _count_same_prompts(self, server: Server, prompts: list[str]) -> int:
        differing = []
        for prompt in prompts:
            served_ids = server.tokenize(self.rules.without_bos(prompt))
            trained_ids = self.rules.trained_ids(prompt)
            if served_ids != trained_ids:
                differing.append((served_ids, trained_ids))
        if len(differing) > _FEW * len(prompts):
            raise self._other_tokens(f"{len(differing)} of {len(prompts)} held-out prompts", *differing[0])
        return len(prompts) - len(differing)

    def _other_tokens(self, what: str, served_ids: list[int], trained_ids: list[int]) -> RunError:
        start = 0
        while served_ids[start : start + 1] == trained_ids[start : start + 1]:
            start += 1
        served = self.rules.tokenizer.convert_ids_to_tokens(served_ids[start : start + 6])
        trained = self.rules.tokenizer.convert_ids_to_tokens(trained_ids[start : start + 6])
        return RunError(
            f"llama-server makes other tokens of {what} than training did. Nothing was written.\n"
            f"  From token {start} on, it has {served}, and training had {trained}.\n  {INSTEAD}"
        )

    # Stops

    def _check_stop_tokens(self, server: Server) -> None:
        for token in self.rules.stop_tokens:
            if not server.stops_at(token):
                name = self.rules.tokenizer.convert_ids_to_tokens(token)
                raise RunError(
                    f"llama-server does not stop at {name}, as training did. Nothing was written.\n  {INSTEAD}"
                )

    def _check_answers_stop(self, model: ServedModel, sample: Sample, served: Examples) -> None:
        """Refuses a file whose answers run on where the trained weights' stopped. Plain text has no such end."""
        if "text" in self.prepared.read_summary().format:
            return
        cut_before = set(sample.tuned().examples.cut)
        newly_cut = [sample.questions[index] for index in served.cut if index not in cut_before]
        with_patience = model.generate(newly_cut, _PATIENCE * sample.most_new_tokens)
        endless = sum(not answer.has_stopped for answer in with_patience)
        # The more answers a model runs on in, the more of the others any rounding can tip over.
        if endless > max(_FEW * len(sample.questions), 2 * math.sqrt(len(cut_before))):
            raise self._too_narrow(f"{endless} of {len(sample.questions)} answers would never stop")

    # Scores

    def _with_answer_scores(self, sample: Sample, examples: Examples) -> Examples:
        if not sample.questions:
            return examples
        setup = self.request.set_up()
        scoring = Scoring(sample.questions, setup.workdir, study_folder=setup.spec.folder)
        for name, measure in sample.spec.measures_of("answers").items():
            (rows,), fingerprint = scoring.rows(name, measure, [examples.answers], [examples.completions])
            if setup.fingerprints.get(name, fingerprint) != fingerprint:
                raise RunError(f"metrics.{name} has changed since it gave the stored scores. Run sweeper score first.")
            examples = with_rows(examples, name, measure, rows)
        return examples

    def _check_gain(self, sample: Sample, served: Scored) -> None:
        objective = objective_on_test(sample.spec)
        spec = sample.spec.with_settings({"sweep.metric": objective.metric, "sweep.direction": objective.direction})
        guard = GainGuard(spec, sample.untuned_scores(), sample.targets, sample.tuned())
        if loss := guard.lost_to_quantization(served):
            raise self._too_narrow(f"the model would lose a marked part of its gain, with {loss}")

    def _too_narrow(self, what: str) -> RunError:
        quantization = self.request.options.quantization
        advice = f"No type is wider, so llama.cpp computes this model otherwise. {INSTEAD}"
        if wider := quantizations.wider(quantization, self.dtype):
            advice = f"Try a wider type: --quantize {' or '.join(wider)}"
        return RunError(f"In {quantization}, {what}. Nothing was written.\n  {advice}")
