"""What the two kinds of trial can do. How each is started and judged is in `driver/kinds/`."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class TrialKind:
    knows_training: bool  # sweeper runs the loop, so it knows the model, the data, the seed and how far a trial will go
    resumes: bool  # from a checkpoint
    keeps_weights: bool  # those of the chosen evaluation, which sweeper then moves, removes and exports
    scores_examples: bool  # each eval example's loss, per token
    spans_nodes: bool


BUILT_IN = TrialKind(knows_training=True, resumes=True, keeps_weights=True, scores_examples=True, spans_nodes=True)
SCRIPT = TrialKind(knows_training=False, resumes=False, keeps_weights=False, scores_examples=False, spans_nodes=False)
RESUMABLE_SCRIPT = replace(SCRIPT, resumes=True)
