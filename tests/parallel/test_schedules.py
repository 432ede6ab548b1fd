"""Schedules are data, and are checked before they run."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from braidflow._compiler.passes.schedules import SCHEDULES, Task, one_by_one, timeline
from braidflow.errors import GraphSetupError, JobError

sizes = st.integers(1, 6)


def finish(name, homes, count):
    schedule = SCHEDULES[name](homes, count)
    return max(time for time, _ in timeline(schedule, len(homes), count))


@given(st.sampled_from(sorted(SCHEDULES)), sizes, st.integers(1, 3), sizes)
def test_every_task_comes_after_those_that_it_needs(name, lanes, chunks, rounds):
    count = rounds * lanes if name == "interleaved" else rounds
    homes = [*range(lanes)] * chunks
    order = [task for _, task in timeline(SCHEDULES[name](homes, count), len(homes), count)]
    for micro_batch in range(count):
        own = [task for task in order if task.micro_batch == micro_batch]
        there_and_back = [task.stage for task in own if task.phase != "weights"]
        assert there_and_back == [*range(len(homes)), *reversed(range(len(homes)))]
        for task in own:
            if task.phase == "weights":
                assert own.index(task) > own.index(task._replace(phase="backward"))


@given(sizes, st.integers(1, 20))
def test_1f1b_holds_a_bounded_number_of_micro_batches(stages, count):
    for stage, lane in enumerate(SCHEDULES["1f1b"](range(stages), count)):
        held = itertools.accumulate(1 if task.phase == "forward" else -1 for task in lane)
        assert max(held) == min(count, stages - stage)


def test_the_finer_schedules_idle_less():
    assert finish("zero_bubble", range(4), 8) + 1 < finish("1f1b", range(4), 8) + 2
    # Interleaved stages are half the size, so two of their time units make one.
    assert (finish("interleaved", [0, 1, 2, 3] * 2, 8) + 2) / 2 < finish("1f1b", range(4), 8) + 2


def test_a_deadlock_or_a_missing_task_is_found():
    (lane,) = one_by_one(1, 2)
    with pytest.raises(JobError, match=r"deadlocks.*0B0: 0F0"):
        timeline([[lane[1], lane[0], *lane[2:]]], 1, 2)
    with pytest.raises(JobError, match="exactly once"):
        timeline([[Task("forward", 0, 0)]], 1, 1)


@pytest.mark.parametrize(
    ("homes", "count", "message"), [("abab", 3, "multiple of 2"), ("aabb", 2, "dealt in turn")]
)
def test_interleaving_says_what_it_needs(homes, count, message):
    with pytest.raises(GraphSetupError, match=message):
        SCHEDULES["interleaved"](homes, count)
