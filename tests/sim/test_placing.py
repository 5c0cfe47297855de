"""A fault strikes when, on whom and where its settings say, and a bad spec is refused with the choices."""

import pytest
from support.simulated import simulator

import rankproof
from rankproof.errors import UsageError
from rankproof.model.cases import Case

GATHER, SUM = Case("all_gather", "uint8", 1), Case("all_reduce", "uint8", 1, "sum")
INPUTS = [[1], [2], [4], [8]]


def lost_messages(settings):
    outputs = simulator(f"zeroed:start=0,{settings}", 4)(GATHER, INPUTS)
    return {f"{sender}{receiver}" for receiver in range(4) for sender in range(4) if not outputs[receiver][sender]}


@pytest.mark.parametrize(
    ("settings", "lost"),
    [
        ("rank=2", "02 12 22 32"),
        ("sender=2", "20 21 23"),
        ("receiver=2", "02 12 32"),
        ("link=3-1", "31"),
        ("sender=0+1,receiver=3", "03 13"),
        ("host=3,per_host=1", "03 13 23 30 31 32"),
        ("between=hosts", "02 03 12 13 20 21 30 31"),
    ],
)
def test_a_fault_strikes_only_the_messages_that_it_is_placed_on(settings, lost):
    assert lost_messages(settings) == set(lost.split())


def test_a_bad_link_spoils_only_its_receivers_sum_and_a_bad_input_everyones():
    assert simulator("miscounted:link=2-0", 4)(SUM, INPUTS) == [[11], [15], [15], [15]]
    assert simulator("miscounted:rank=2", 4)(SUM, INPUTS) == [[11]] * 4


@pytest.mark.parametrize(
    ("settings", "cleared"),
    [
        ("start=50%", range(5, 10)),
        ("start=-3", range(7, 10)),
        ("start=2,stop=-6", range(2, 4)),
        ("start=1,length=2", range(1, 3)),
        ("past=4", range(8, 10)),
        ("past=5", ()),
        ("start=1KiB", ()),
    ],
)
def test_a_fault_strikes_only_its_bytes(settings, cleared):
    output = simulator(f"zeroed:{settings}", 2)(Case("send_recv", "uint8", 10), [[7] * 10] * 2)[1]
    assert [at for at, value in enumerate(output) if not value] == list(cleared)


@pytest.mark.parametrize(
    ("settings", "struck"),
    [
        ("every=4", [4, 8, 12]),
        ("after=10", [11, 12]),
        ("above=9,upto=11", [10, 11]),
        ("count=odd,every=3", [5, 11]),
        ("op=gather+scatter", []),
        ("dtype=bf16", []),
        ("reduce=max", []),
        ("OP=AllReduce, Above = 11B", [12]),
    ],
)
def test_a_fault_strikes_only_in_its_calls(settings, struck):
    call = simulator(f"zeroed:{settings}", 2)
    outputs = {count: call(Case("all_reduce", "uint8", count, "sum"), [[1] * count] * 2) for count in range(1, 13)}
    assert [count for count, output in outputs.items() if 0 in output[1]] == struck


def test_a_rate_is_the_share_of_calls_that_are_struck():
    call = simulator("zeroed:rate=30%", 2)
    assert 250 < sum(call(SUM, INPUTS[:2])[1] == [0] for _ in range(1000)) < 350


def test_any_lifts_a_default_limit():
    assert simulator("bit-flip:rank=any,bit=7", 2)(SUM, INPUTS[:2]) == [[131], [131]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fault": "bitflip"}, "did you mean bit-flip.*choose from: unwritten"),
        ({"fault": ""}, "unknown fault"),
        ({"fault": "bit-flip:rnk=2"}, "did you mean rank.*choose from: op, dtype"),
        ({"fault": "zeroed:bit=2"}, "unknown setting 'bit'"),
        ({"fault": "bit-flip:op=gather,scatter"}, "join several values with"),
        ({"fault": "bit-flip:op=allgater"}, "did you mean all_gather"),
        ({"fault": "bit-flip:rank=-1"}, "rank=-1: give a whole number"),
        ({"fault": "bit-flip:rank=1,rank=2"}, "given twice"),
        ({"fault": "bit-flip:above=much"}, "is not a size"),
        ({"fault": "bit-flip:rate=0"}, "above 0 and at most 1"),
        ({"fault": "bit-flip:link=1-1"}, "another rank"),
        ({"fault": "bit-flip:above=2KiB,upto=1KiB"}, "no size is above"),
        ({"fault": "bit-flip:rank=3", "ranks": 3}, "on rank 3, and there are 3 ranks"),
        ({"fault": "disagreement:rank=any"}, "and not all"),
        ({"fault": "bit-flip:wire=0"}, "only JACCL has wires"),
        ({"fault": "bit-flip:on=jaccl-ring,link=0-2", "ranks": 5}, "only neighbours"),
        ({"fault": ["mlx-4443", "mlx-3451"]}, "different clusters"),
        ({"fault": "mlx-3451", "ranks": 9}, "at most 8 ranks"),
        ({"ranks": 4097}, "from 1 to 4,096"),
        ({"ranks": 4096, "sizes": "64GiB"}, "of memory"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(arguments, message):
    with pytest.raises(UsageError, match=message):
        rankproof.sweep(backend="sim", **arguments)
