"""The pipeline schedule, against the formulas of the Megatron papers and against its own timeline."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbpkg.planning import schedule


@given(st.integers(1, 6), st.integers(1, 4), st.integers(1, 6), st.randoms())
def test_the_bubble_and_the_micro_batches_in_flight(pp, vpp, rounds, random):
    vpp, count = (vpp, rounds * pp) if pp > 1 else (1, rounds)
    assert schedule.finish_times([([(1, 2)] * pp * vpp, pp, count, False)])[0][0] == 3 * (
        count * vpp + pp - 1
    )
    in_flight, _ = schedule.peak_memory([1] * pp * vpp, [(0, 0)] * pp * vpp, pp, count)
    assert in_flight[0] == min(pp if vpp == 1 else pp * vpp + pp - 1, count * vpp)

    times = [(random.uniform(1, 1.3), random.uniform(2, 2.6)) for _ in range(pp * vpp)]
    slots = schedule.timeline(times, pp, count)
    assert len({slot[1:4] for slot in slots}) == len(slots) == 2 * pp * vpp * count
    assert schedule.finish_times([(times, pp, count, False)])[0][0] == pytest.approx(
        max(slot.end for slot in slots), rel=0.05
    )


@given(st.integers(2, 8), st.integers(0, 20))
def test_dualpipev(pp, more):
    count, times = 2 * pp - 1 + more, [(1, 1)] * 2 * pp
    slots = schedule.timeline(times, pp, count, True)
    assert len({slot[1:4] for slot in slots}) == len(slots) == 4 * pp * count
    first = [slot.stage for slot in sorted(slots, key=lambda slot: slot.start) if slot.micro_batch == 0]
    assert first == [*range(pp), *reversed(range(pp))] * 2
    # DeepSeek's figures for 2 × pp chunks: a bubble of (pp − 1)(F&B + B − 3W), and 2 × pp + 1 in flight.
    (finish,) = schedule.finish_times([(times, pp, count, True)])
    assert finish[0] == max(slot.end for slot in slots) <= 4 * count + 3 * (pp - 1)
    in_flight, _ = schedule.peak_memory([1] * 2 * pp, [(0, 0)] * 2 * pp, pp, count + 1, True)
    assert set(in_flight) == {2 * pp + 1}


@given(st.integers(1, 6), st.integers(1, 4), st.integers(1, 9), st.booleans(), st.randoms())
def test_the_peak_memory_is_that_of_the_whole_timeline(pp, vpp, rounds, dualpipe, random):
    vpp = 2 if dualpipe else vpp if pp > 1 else 1
    count = (rounds + dualpipe) * pp if vpp > 1 else rounds
    saved = [random.randrange(100) for _ in range(pp * vpp)]
    temporary = [(random.randrange(300), random.randrange(300)) for _ in saved]
    allocated, most = [0] * pp, [0] * pp
    for slot in schedule.timeline([(1, 2)] * pp * vpp, pp, count, dualpipe):
        allocated[slot.stage] += 0 if slot.backward else saved[slot.chunk]
        most[slot.stage] = max(most[slot.stage], allocated[slot.stage] + temporary[slot.chunk][slot.backward])
        allocated[slot.stage] -= saved[slot.chunk] if slot.backward else 0
    assert sum(schedule.peak_memory(saved, temporary, pp, count, dualpipe)).tolist() == most
