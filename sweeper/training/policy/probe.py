"""Samples the untuned model on ever more prompts, until it is clear that `grpo` has something to learn from."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from sweeper.data.tokens.token_files import Split
from sweeper.metrics.rewards import Rewards
from sweeper.protocol.probe import Probe, SampledAnswer
from sweeper.spec.objectives import REWARD
from sweeper.spec.settings import Spec
from sweeper.spec.space import extremes
from sweeper.training.evaluation.evaluator import Evaluator
from sweeper.training.policy.rollouts import Group, Rollouts

_FIRST_PROMPTS = 2  # most tasks show a signal at once


def run(model: Any, spec: Spec, split: Split, evaluator: Evaluator) -> Probe:
    """Uses the search's largest group, and of its temperatures the one that is nearest to 1."""
    ends = [spec.train_with(point) for point in extremes(spec.space)]
    temperature = min(max(1.0, ends[0].temperature), ends[-1].temperature)
    rows = np.random.RandomState(spec.seed).permutation(len(split))[: spec.sweep.generation.probe_prompts].tolist()
    workdir = Path(evaluator.request.workdir or ".")
    trainer_state = {"global_step": 0, "max_steps": spec.train.max_steps or len(split), "epoch": 0.0}
    groups: list[Group] = []
    with contextlib.closing(Rewards(spec.measures[REWARD].parts, workdir, evaluator.data.questions)) as rewards:
        rollouts = Rollouts(split, evaluator.generator, rewards, ends[-1].group_size, temperature)
        while True:
            more = rows[len(groups) : max(_FIRST_PROMPTS, 2 * len(groups))]
            groups += rollouts.sample(model, more, spec.seed, trainer_state)
            probe = _probe_of(groups, rollouts)
            if len(groups) == len(rows) or (probe.groups_with_signal and not probe.is_nearly_all_cut):
                return probe


def _probe_of(groups: list[Group], rollouts: Rollouts) -> Probe:
    answers = []
    groups_with_signal = 0
    for group in groups:
        rewards = rollouts.rewards_of(group)
        groups_with_signal += rewards.has_signal
        question = rollouts.questions[group.row]
        for index, answer in enumerate(group.answers):
            sampled = SampledAnswer(
                place=str(question.place),
                text=rollouts.decoder.text(answer.tokens, question),
                is_cut=rollouts.is_cut(answer),
                scores={name: scores[index] for name, scores in rewards.by_name.items()},
            )
            answers.append(sampled)
    return Probe(len(groups), groups_with_signal, rollouts.temperature, rollouts.generator.max_new_tokens, answers)
