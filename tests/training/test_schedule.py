import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sweeper.training.batching.schedule import StepSchedule, deal


@given(st.integers(1, 40), st.integers(1, 50), st.sampled_from([0.3, 1, 2, 2.5]))
def test_each_epoch_takes_every_example_once_in_an_order_that_ignores_the_batch_size(examples, batch, epochs):
    schedule, single = StepSchedule(examples, batch, epochs, 1), StepSchedule(examples, 1, epochs, 1)
    steps = [schedule.rows(step).tolist() for step in range(schedule.steps)]
    order = [row for step in steps for row in step]
    assert order == [single.rows(step)[0] for step in range(single.steps)]
    assert len(order) == max(1, round(examples * epochs))
    assert all(
        len(set(order[at : at + examples])) == len(order[at : at + examples]) for at in range(0, len(order), examples)
    )
    assert all(len(step) == batch or schedule.seen(done) % examples == 0 for done, step in enumerate(steps[:-1], 1))
    assert schedule.crosses(schedule.steps, [1.0])


@given(st.lists(st.integers(2, 99), min_size=1, max_size=40), st.integers(1, 9), st.integers(1, 9))
def test_ranks_get_every_example_once_and_the_same_number_of_micro_batches(lengths, world_size, size):
    rows = np.arange(len(lengths))
    dealt = [deal(rows, np.array(lengths), rank, world_size, size) for rank in range(world_size)]
    assert sorted(row for parts in dealt for part in parts for row in part) == list(rows)
    assert len({len(parts) for parts in dealt}) == 1
    assert max(len(part) for parts in dealt for part in parts) <= size


def test_no_micro_batch_has_examples_from_both_sides_of_a_border_and_the_ranks_stay_in_step():
    lengths, rows = np.array([3, 9, 4, 8, 7, 2, 5]), np.arange(7)
    dealt = [[lengths[part].tolist() for part in deal(rows, lengths, rank, 2, 8, border=5)] for rank in (0, 1)]
    assert dealt == [[[9, 7], [5, 3]], [[8], [4, 2]]]
