"""How many examples an evaluation runs in one batch. Without gradients more fit than in training, which is faster."""

from dataclasses import dataclass

from sweeper.data.tokens.token_files import Split
from sweeper.spec.trial import TrialSettings
from sweeper.training import generation, memory
from sweeper.training.worker import Worker

_OF_IDLE_MEMORY = 0.7  # the share of the room of training's activations that generation takes


@dataclass(frozen=True)
class BatchSizes:
    """For an evaluation every rank must ask, and all get the same answer."""

    worker: Worker
    settings: TrialSettings
    micro_batch_size: int

    def for_loss(self, split: Split) -> int:
        worker = self.worker
        if worker.head:
            values_per_token = 8 * worker.collator.hidden_size
        else:
            values_per_token = max(worker.vocabulary_size, 32_000)
        example_bytes = int(split.sizes.max()) * values_per_token * 24
        return self._settled(worker.spare_bytes // example_bytes)

    def for_generation(self, max_new_tokens: int) -> int:
        worker = self.worker
        data = worker.eval_data
        longest_prompt = max((data.split[question.row].prompt_length for question in data.questions), default=0)
        return self._settled(self._rows_that_fit(longest_prompt + max_new_tokens))

    def for_sampling(self, max_new_tokens: int) -> int:
        """Returns how many answers `grpo` samples at once. A micro-batch that is set bounds only the backward pass."""
        longest_prompt = int(self.worker.train_split.prompt_lengths.max())
        return max(self.micro_batch_size, self._rows_that_fit(longest_prompt + max_new_tokens))

    def _rows_that_fit(self, tokens: int) -> int:
        worker = self.worker
        room = max(worker.spare_bytes, int(_OF_IDLE_MEMORY * memory.idle_bytes(worker.ranks.device)))
        return generation.batch_size_for(worker.base, worker.collator.hidden_size, tokens, room)

    def _settled(self, fitting: int) -> int:
        # An int8 layer's outliers depend on the whole batch, so only examples alone have a score of their own.
        if self.settings.model.quantization == "int8":
            return 1
        if self.settings.resources.micro_batch_size != "auto":
            return self.micro_batch_size
        return max(self.micro_batch_size, self.worker.ranks.least(fitting))
