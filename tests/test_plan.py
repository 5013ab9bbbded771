import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeper.training.plan import Plan, deal
from sweeper.training.text_metrics import score_text


@given(st.integers(1, 40), st.integers(1, 50), st.sampled_from([0.3, 1, 2, 2.5]))
def test_each_epoch_takes_every_example_once_in_an_order_that_ignores_the_batch_size(examples, batch, epochs):
    plan, single = Plan(examples, batch, epochs, 1), Plan(examples, 1, epochs, 1)
    steps = [plan.rows(step).tolist() for step in range(plan.steps)]
    order = [row for step in steps for row in step]
    assert order == [single.rows(step)[0] for step in range(single.steps)]
    assert len(order) == max(1, round(examples * epochs))
    assert all(
        len(set(order[at : at + examples])) == len(order[at : at + examples]) for at in range(0, len(order), examples)
    )
    assert all(len(step) == batch or plan.seen(done) % examples == 0 for done, step in enumerate(steps[:-1], 1))
    assert plan.crosses(plan.steps, [1.0])


@given(st.lists(st.integers(2, 99), min_size=1, max_size=40), st.integers(1, 9), st.integers(1, 9))
def test_ranks_get_every_example_once_and_the_same_number_of_micro_batches(lengths, world_size, size):
    rows = np.arange(len(lengths))
    dealt = [deal(rows, np.array(lengths), rank, world_size, size) for rank in range(world_size)]
    assert sorted(row for parts in dealt for part in parts for row in part) == list(rows)
    assert len({len(parts) for parts in dealt}) == 1
    assert max(len(part) for parts in dealt for part in parts) <= size


def test_rouge_matches_a_count_by_hand_in_english_and_chinese():
    assert score_text("the red fox", "The red owl sings") == pytest.approx([4 / 7, 2 / 5, 4 / 7, 0])
    assert score_text("你好吗", "你好")[0] == pytest.approx(4 / 5)
    assert score_text(" yes\n", "yes")[3] == 1
