"""Many failed cases become few findings, each with the kind that all its cases bear out."""

from dataclasses import replace

import numpy as np
from support.spoiled import TrueCall

from rankproof.collectives.diagnose.causes import Shape, find_causes
from rankproof.collectives.diagnose.selection import LABEL_COST, SWITCH_COST, choose_labels
from rankproof.collectives.evidence import Failure
from rankproof.collectives.shrink.races import fold_into_races

COUNTS = (1, 2, 3, 17, 100, 1025, 4099)


def failures(op, dtype, spoil, counts=COUNTS, rank=0, **options):
    for count in counts:
        call = TrueCall(op, dtype, count, rank=rank, **options)
        output = call.right()
        spoil(output, call)
        if output.tobytes() != call.right().tobytes():
            yield Failure(call.case, 0, call.serial, 1, 1, ((rank, rank + 1),), (call.diagnose(output),))


def kinds(*groups):
    return [cause.kind for cause in find_causes(failure for group in groups for failure in group)]


def clear_the_lowest_bit(output, call):
    output.view(np.uint32)[:] &= ~np.uint32(1)


def flip_one_low_bit(output, call):
    output.view(np.uint8)[0] ^= 1


def zero_the_tail(output, call):
    output[len(output) // 2 :] = 0


def test_a_cut_bit_and_a_flipped_bit_are_told_apart_by_the_larger_cases():
    assert kinds(failures("gather", "float32", clear_the_lowest_bit)) == ["precision"]
    assert kinds(failures("gather", "float32", flip_one_low_bit)) == ["bit-flip"]


def test_one_misplaced_element_a_call_is_enough():
    def repeat_the_first(output, call):
        output[-1] = output[0]

    assert kinds(failures("all_reduce", "float32", repeat_the_first, counts=range(20, 20_000, 1777))) == ["misplaced"]


def test_a_random_byte_that_sometimes_fits_by_chance_stays_unexplained():
    random = np.random.default_rng(0)

    def spoil(output, call):
        output.view(np.uint8)[0] ^= 4 if call.case.count == 23 else random.integers(1, 256)

    assert kinds(failures("send_recv", "int32", spoil, counts=range(20, 40))) == ["unexplained"]


def test_how_a_fault_looks_in_other_reductions_is_no_second_finding():
    def without_rank_2(reduce):
        def spoil(output, call):
            output[:] = reduce([*call.inputs()[:2], np.zeros_like(output)], axis=0)

        return spoil

    sums = failures("all_reduce", "int32", without_rank_2(np.sum))
    products = failures("all_reduce", "int32", without_rank_2(np.prod), reduce="prod")
    maxima = failures("all_reduce", "int32", without_rank_2(np.max), reduce="max")
    assert kinds(sums, products, maxima) == ["miscounted"]


def test_two_faults_at_different_sizes_of_one_op_are_two_findings():
    small = failures("all_gather", "int32", flip_one_low_bit, counts=(17, 40, 100))
    large = failures("all_gather", "int32", zero_the_tail, counts=(5000, 9000))
    assert sorted(kinds(small, large)) == ["bit-flip", "zeroed"]


def test_one_kind_on_different_ranks_in_different_ops_is_two_findings_and_on_one_rank_is_one():
    def both(second_rank):
        return failures("all_gather", "int32", zero_the_tail), failures(
            "all_reduce", "int32", zero_the_tail, rank=second_rank
        )

    assert (len(kinds(*both(0))), len(kinds(*both(2)))) == (1, 2)


def test_an_op_that_cannot_say_which_ranks_are_at_fault_does_not_join_two_faults():
    one, other = failures("all_gather", "int32", zero_the_tail), failures("all_reduce", "int32", zero_the_tail, rank=2)
    assert kinds(one, other, failures("gather", "int32", zero_the_tail)) == ["zeroed", "zeroed"]


def test_a_fault_of_other_reductions_is_a_finding_where_the_sums_of_its_dtype_are_right():
    sums = failures("all_reduce", "int32", flip_one_low_bit)
    maxima = failures("all_reduce", "float32", zero_the_tail, reduce="max")
    assert sorted(kinds(sums, maxima)) == ["bit-flip", "zeroed"]


def test_larger_cases_that_nobody_examined_do_not_silence_the_small_ones():
    tiny = failures("all_reduce", "int32", zero_the_tail, counts=(4, 8, 16))
    large = failures("all_reduce", "int32", zero_the_tail, counts=(20, 100))
    unexamined = (replace(failure, observations=()) for failure in large)
    assert sorted(kinds(tiny, unexamined, failures("gather", "int32", flip_one_low_bit))) == ["bit-flip", "zeroed"]


def test_tiny_cases_with_no_explanation_do_not_add_up_to_a_finding():
    def spoil(output, call):
        output.view(np.uint8)[0] ^= 0x5B

    tiny = list(failures("all_reduce", "int32", spoil, counts=range(1, 17)))
    assert sum(1 for failure in tiny if not failure.observations[0].explanations) > 8
    assert kinds(tiny, failures("all_gather", "int32", flip_one_low_bit)) == ["bit-flip"]


def test_a_fault_of_an_unusual_form_is_a_finding_for_each_op_unless_it_strikes_at_random():
    always = [
        failure for op in ("all_gather", "all_reduce") for failure in failures(op, "int32", zero_the_tail, mode="async")
    ]
    assert kinds(always) == ["zeroed", "zeroed"]
    assert kinds(replace(failure, calls=50) for failure in always) == ["zeroed"]


def test_each_failure_has_one_cause_and_an_unexamined_one_goes_with_the_cases_most_like_it():
    small = list(failures("all_gather", "int32", flip_one_low_bit, counts=(17, 40, 70, 100, 120)))
    large = list(failures("all_gather", "int32", zero_the_tail, counts=(4000, 5000, 9000)))
    small[-1], large[0] = (replace(failure, observations=()) for failure in (small[-1], large[0]))
    causes = find_causes(small + large)
    assert {cause.kind: cause.failures for cause in causes} == {"bit-flip": small, "zeroed": large}


def test_a_label_must_earn_its_cost_and_more_if_it_interrupts_another():
    def labels(bits, *, interrupts):
        usual, odd = [{"usual": 100.0}], [{"odd": bits}]
        return choose_labels([usual + odd + usual] if interrupts else [usual, odd])

    for cost, interrupts in ((LABEL_COST, False), (LABEL_COST + 2 * SWITCH_COST, True)):
        assert labels(cost - 1, interrupts=interrupts) == ["usual"]
        assert labels(cost + 1, interrupts=interrupts) == ["usual", "odd"]


def test_a_compromise_between_two_labels_is_dropped_once_both_are_chosen():
    assert choose_labels([[{"both": 60.0, "one": 100.0}], [{"both": 60.0, "other": 100.0}]]) == ["one", "other"]


def test_a_race_takes_the_faults_of_its_op_that_come_and_go_and_no_others():
    def cause(kind, op, wrong_calls):
        (found,) = find_causes(failures(op, "int32", zero_the_tail))
        return replace(found, kind=kind, shape=Shape(facts={"calls": 50, "wrong_calls": wrong_calls}))

    rare, race = cause("unwritten", "all_gather", 1), cause("overtaken", "all_gather", 9)
    others = [cause("unwritten", "all_gather", 50), cause("bit-flip", "all_gather", 1), cause("stale", "all_to_all", 1)]
    causes = [rare, race, *others]
    fold_into_races(causes)
    assert causes == [race, *others] and len(race.failures) == 2 * len(rare.failures)
