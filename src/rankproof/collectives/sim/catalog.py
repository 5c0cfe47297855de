"""The faults that have names."""

from rankproof.collectives.sim import mechanisms as m
from rankproof.collectives.sim.fault import CatalogEntry, PlantedFault, Stage
from rankproof.collectives.sim.settings import HOW, KEYS, Settings, read_settings
from rankproof.errors import UsageError, choose
from rankproof.units import MIB

_REDUCING = "op=all_reduce+reduce_scatter+reduce"
_FLOAT_SUMS = "dtype=float32,reduce=sum"
_RING_GATHER = "on=jaccl-ring,op=all_gather"
_LONGEST_SPEC = 1000

# fmt: off
_INVENTED = (
    CatalogEntry("unwritten", "unwritten", Stage.OUTPUT, m.skip_copy, "rank=1", "the result is never copied out"),
    CatalogEntry("unwritten-bytes", "unwritten", Stage.OUTPUT, m.skip_copy, "rank=1,start=-3",
        "a copy is three bytes short"),
    CatalogEntry("unwritten-tail", "unwritten", Stage.WIRE, m.skip_copy, "op=all_gather+gather,past=16",
        "gathers send whole 16-byte words only"),
    CatalogEntry("unwritten-odd", "unwritten", Stage.OUTPUT, m.skip_copy,
        "op=all_reduce,dtype=int32+float32,count=odd,start=-4", "a loop over pairs misses the odd element"),
    CatalogEntry("zeroed", "zeroed", Stage.OUTPUT, m.clear, "rank=1,start=50%",
        "the second half of the output is cleared"),
    CatalogEntry("zeroed-page", "zeroed", Stage.OUTPUT, m.clear, "rank=1,start=8KiB,length=4KiB",
        "one page of the output is mapped anew"),
    CatalogEntry("zeroed-bytes", "zeroed", Stage.OUTPUT, m.clear, "rank=1,start=101,length=6",
        "six bytes are cleared, across the edges of elements"),
    CatalogEntry("misplaced", "misplaced", Stage.WIRE, m.read_elsewhere,
        "op=all_gather,above=32KiB,start=50%,by=-50%", "the second half of a message repeats the first"),
    CatalogEntry("shifted", "misplaced", Stage.OUTPUT, m.read_elsewhere, "rank=1,by=16",
        "the result is copied out from 16 bytes too far on"),
    CatalogEntry("shifted-byte", "misplaced", Stage.OUTPUT, m.read_elsewhere, "rank=1,start=50%,by=-1",
        "half of the result slips by one byte"),
    CatalogEntry("shifted-input", "misplaced", Stage.INPUT, m.read_elsewhere, f"rank=1,{_REDUCING},by=64",
        "one rank's input is read from the wrong offset before it is reduced"),
    CatalogEntry("swapped-halves", "misplaced", Stage.OUTPUT, m.swap_halves, "op=all_reduce,above=4KiB",
        "two frames of a sum arrive out of order"),
    CatalogEntry("swapped-ranks", "misplaced", Stage.RESULT, m.swap_sources, "op=all_gather+gather+all_to_all",
        "the first and the last rank's regions change places"),
    CatalogEntry("wrong-piece", "misplaced", Stage.RESULT, m.take_next_piece, "op=reduce_scatter+scatter+all_to_all",
        "each rank gets its neighbour's piece"),
    CatalogEntry("wrong-peer", "misplaced", Stage.RESULT, m.hear_wrong_peer, "rank=1,op=send_recv",
        "a receive matches another rank's message"),
    CatalogEntry("wrong-wire", "misplaced", Stage.OUTPUT, m.read_elsewhere,
        "on=jaccl-ring,wires=2,op=all_reduce,wire=1,by=-2KiB", "the ring's second wire reads from the wrong offset"),
    CatalogEntry("stale", "stale", Stage.OUTPUT, m.deliver_earlier, "rank=1,ago=1,pool=one",
        "the result is copied out before it arrives, so it is the call before's"),
    CatalogEntry("stale-part", "stale", Stage.OUTPUT, m.deliver_earlier, "rank=1,start=75%,ago=2,pool=one",
        "of two buffers used in turn, the last quarter is not refreshed"),
    CatalogEntry("stale-input", "stale", Stage.INPUT, m.deliver_earlier, f"rank=1,{_REDUCING},ago=1,pool=one",
        "one rank contributes its input of the call before"),
    CatalogEntry("stale-size", "stale", Stage.OUTPUT, m.deliver_earlier_size, "rank=1,ago=1,pool=one",
        "the first call of a new size gets the old size's result"),
    CatalogEntry("stale-dtype", "stale", Stage.OUTPUT, m.deliver_earlier_dtype,
        "rank=1,op=all_gather,upto=4KiB,ago=1,pool=size",
        "the first call of a new dtype gets the old dtype's result of that size"),
    CatalogEntry("miscounted", "miscounted", Stage.INPUT, m.leave_out, f"rank=1,{_REDUCING}", "one rank is left out"),
    CatalogEntry("counted-twice", "miscounted", Stage.INPUT, m.count_twice, f"rank=1,{_REDUCING}",
        "one rank is counted twice"),
    CatalogEntry("dropped-part", "miscounted", Stage.INPUT, m.leave_out, f"rank=1,{_REDUCING},start=25%,stop=50%",
        "one rank is left out of a quarter of the buffer"),
    CatalogEntry("one-for-all", "miscounted", Stage.RESULT, m.count_first_for_all, "op=all_reduce",
        "rank 0 is counted in the place of every rank"),
    CatalogEntry("wrong-op", "wrong-op", Stage.RESULT, m.reduce_otherwise, "reduce=sum,to=max",
        "sum returns the maximum"),
    CatalogEntry("wrong-op-tail", "wrong-op", Stage.RESULT, m.reduce_otherwise, "reduce=max,past=64,to=sum",
        "the scalar tail of a vector loop for max adds"),
    CatalogEntry("precision", "precision", Stage.OUTPUT, m.round_off, f"{_FLOAT_SUMS},bits=8",
        "float32 sums are rounded to bfloat16"),
    CatalogEntry("truncated-result", "precision", Stage.OUTPUT, m.cut_off, f"{_FLOAT_SUMS},bits=11",
        "float32 sums are truncated to TF32"),
    CatalogEntry("rounded-inputs", "precision", Stage.INPUT, m.round_off, f"{_FLOAT_SUMS},bits=11",
        "float32 inputs are rounded to TF32 before they are summed"),
    CatalogEntry("truncated-inputs", "precision", Stage.INPUT, m.cut_off, f"{_FLOAT_SUMS},bits=8",
        "float32 inputs lose their low 16 bits before they are summed"),
    CatalogEntry("rounded-part", "precision", Stage.OUTPUT, m.round_off,
        "dtype=float32,op=all_gather,start=50%,bits=8", "half of a gather is compressed to bfloat16"),
    CatalogEntry("rounded-partial-sums", "precision", Stage.RESULT, m.round_partial_sums, f"{_FLOAT_SUMS},bits=8",
        "float32 is summed in a bfloat16 accumulator"),
    CatalogEntry("ints-as-floats", "precision", Stage.OUTPUT, m.round_off, "dtype=int32,reduce=sum,bits=24",
        "int32 sums pass through float32"),
    CatalogEntry("bit-flip", "bit-flip", Stage.OUTPUT, m.flip_bit, "rank=1,bit=5", "one bit flips in each call"),
    CatalogEntry("bit-flip-low", "bit-flip", Stage.OUTPUT, m.flip_bit, "rank=1,dtype=float32,bit=0",
        "the lowest bit of one float flips"),
    CatalogEntry("bit-flip-link", "bit-flip", Stage.WIRE, m.flip_bit, "link=0-1,bit=12",
        "one link flips a bit in each message, before any sum"),
    CatalogEntry("stuck-bit", "bit-flip", Stage.OUTPUT, m.set_bit, "rank=1,bit=3",
        "one bit of every element is stuck at 1"),
    CatalogEntry("overrun", "overrun", Stage.MEMORY, m.write_past_end, "rank=1,bytes=16",
        "a copy runs past the output"),
    CatalogEntry("underrun", "overrun", Stage.MEMORY, m.write_before_start, "rank=1,op=all_gather,bytes=1",
        "one byte lands before the output"),
    CatalogEntry("input-changed", "input-changed", Stage.MEMORY, m.use_input_as_scratch,
        "rank=1,op=all_reduce,start=50%", "half of the input serves as scratch space"),
    CatalogEntry("garbage", "unexplained", Stage.OUTPUT, m.scramble, "rank=1,above=64,start=50%",
        "half of the output is random bytes"),
    CatalogEntry("disagreement", "disagreement", Stage.START, None, "rank=1", "one rank is started with another seed"),
    CatalogEntry("hang", "hang", Stage.HALT, m.never_arrive, "rank=1,op=all_gather,above=4KiB",
        "one rank never makes a call"),
    CatalogEntry("lost-message", "hang", Stage.HALT, m.never_return, "link=0-1,op=send_recv,above=4KiB",
        "a message is lost, and its receiver waits for ever"),
    CatalogEntry("crash", "crash", Stage.HALT, m.die, "rank=1,op=all_reduce,above=4KiB",
        "one rank is killed inside a call"),
    CatalogEntry("error", "error", Stage.HALT, m.raise_error, "op=all_gather,above=32KiB",
        "a call raises on every rank"),
    CatalogEntry("error-on-one", "error", Stage.HALT, m.raise_error, "rank=1,op=all_reduce,above=4KiB",
        "a call raises on one rank"),
)

# The MLX faults follow the upstream source. The rest follow a report's symptom, and their mechanism is a guess.
_REPORTED = (
    CatalogEntry("mlx-4443", "unwritten", Stage.FRAMES, m.make_both_gather_mistakes, _RING_GATHER,
        "JACCL ring all_gather in MLX 0.32.1 and 0.32.2: both faults below"),
    CatalogEntry("mlx-4443-halves", "unwritten", Stage.FRAMES, m.send_lower_half_both_ways, _RING_GATHER,
        "both directions carry the lower half of each region"),
    CatalogEntry("mlx-4443-bound", "unwritten", Stage.FRAMES, m.bound_by_one_region, _RING_GATHER,
        "only rank 0's region moves"),
    CatalogEntry("mlx-3451", "misplaced", Stage.OWN, m.refill_staging_early, "on=jaccl-mesh,op=all_reduce",
        "JACCL mesh all_sum in MLX 0.31.2: a rank's own frame k is replaced by its frame k + 2", shows_by=MIB),
    CatalogEntry("mlx-3152", "stale", Stage.WIRE, m.deliver_earlier, "on=jaccl-mesh,link=0-1,rate=10%,ago=1,pool=one",
        "a failed transfer goes unnoticed, and the old receive buffer is used"),
    CatalogEntry("mlx-4475", "hang", Stage.HALT, m.never_return, "on=jaccl-ring,op=all_reduce,reduce=sum,rate=3.5%",
        "the ring deadlocks in 3 to 4% of sums"),
    CatalogEntry("nccl-1950", "unwritten", Stage.OUTPUT, m.skip_copy, "reduce=avg,past=16",
        "avg leaves the last elements unwritten"),
    CatalogEntry("nccl-tests-167", "miscounted", Stage.WIRE, m.leave_out,
        "between=hosts,op=all_reduce,reduce=sum,start=64KiB",
        "sums are wrong only above a size, and only between hosts"),
    CatalogEntry("nccl-2001", "stale", Stage.OUTPUT, m.deliver_earlier,
        "op=all_reduce,above=768KiB,upto=1MiB,rate=30%,start=-64KiB,ago=1,pool=one",
        "wrong in about 30% of calls near 1 MiB"),
    CatalogEntry("nccl-tests-172", "bit-flip", Stage.WIRE, m.flip_bit, "host=1,rate=2%,bit=9",
        "one host corrupts data now and then"),
    CatalogEntry("rccl-1556", "miscounted", Stage.RESULT, m.keep_own, "op=all_reduce,past=128",
        "all_reduce is wrong when the size is no multiple of 128"),
    CatalogEntry("rccl-745", "wrong-op", Stage.RESULT, m.swap_min_and_max, "reduce=max+min", "min and max are swapped"),
    CatalogEntry("rocm-10322", "wrong-op", Stage.RESULT, m.reduce_otherwise, "reduce=avg,to=sum",
        "avg returns the sum"),
)
# fmt: on

CATALOG = {entry.name: entry for entry in (*_INVENTED, *_REPORTED)}
NONE = CatalogEntry("none", "", Stage.OUTPUT, None, "", "no fault: a healthy cluster, as in none:on=jaccl-ring,wires=2")


def read_fault(spec: str) -> PlantedFault:
    """The fault that `NAME` or `NAME:KEY=VALUE,...` describes."""
    if len(spec) > _LONGEST_SPEC:
        raise UsageError(f"--fault takes at most {_LONGEST_SPEC:,} characters, not {len(spec):,}")
    name, _, given = spec.partition(":")
    entry = CATALOG.get(choose("fault", name, [*CATALOG, NONE.name]), NONE)
    own = {pair.partition("=")[0] for pair in entry.defaults.split(",")}
    keys = [key for key in KEYS if key not in HOW or key in own]
    try:
        return PlantedFault(entry, read_settings(given, read_settings(entry.defaults, Settings(), keys), keys))
    except UsageError as error:
        raise UsageError(f"--fault {entry.name}: {error}") from error
