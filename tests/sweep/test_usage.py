import sys

import pytest
from support.command import rankproof

from rankproof import UsageError, sweep
from rankproof.backends import catalog


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ops": "all_redcue"}, r"did you mean all_reduce.*choose from: all_reduce, all_gather"),
        ({"ops": ""}, "no op was given"),
        ({"dtypes": "int32,float31"}, "unknown dtype 'float31'.*bfloat16"),
        ({"reduce": "median"}, "choose from: sum, max"),
        ({"backend": "ucx"}, "choose from: auto, mpi, gloo"),
        ({"profile": "fast"}, "choose from: quick, standard, deep"),
        ({"sizes": "4,big"}, "'big' is not a size"),
        ({"sizes": "6", "dtypes": "int32"}, "6 bytes is no whole number of int32"),
        ({"sizes": "2MiB", "max_size": "1MiB"}, "above --max-size"),
        ({"sizes": "900TiB"}, "of memory"),
        ({"repeat": 0}, "--repeat must be a whole number from 1"),
        ({"ranks": 0}, "-n must be a whole number from 1"),
        ({"ranks": 100_000}, "-n must be a whole number from 1 to 256"),
        ({"timeout": -1}, "length of time"),
        ({"seed": -1}, "--seed must be"),
        ({"fault": "bit-flip"}, "add --backend sim"),
        ({"backend": "mlx-jaccl"}, "between Macs"),
    ],
)
def test_a_bad_argument_is_named_with_the_valid_choices(arguments, message):
    with pytest.raises(UsageError, match=message):
        sweep(**arguments)


def test_names_may_be_spelled_in_any_case_and_by_their_usual_short_forms():
    report = sweep(backend="SIM", ops=" AllReduce, all-gather", dtypes="BF16,fp32", reduce="SUM", sizes="1kib")
    plain = sweep(backend="sim", ops="all_reduce,all_gather", dtypes="bfloat16,float32", reduce="sum", sizes=1024)
    assert report.grid == plain.grid and report.counts.passed >= 4


def test_with_no_back_end_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr(catalog, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"(?s)no back end is installed.*pip install mpi4py mpich.*pip install torch"):
        sweep()
    with pytest.raises(UsageError, match="the gloo back end needs torch"):
        sweep(backend="gloo")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sweep", "--ops", "[red]\x1b[2Jx"], r"unknown op '[red]\x1b[2Jx'"),
        (["sweep", "--sises", "4"], "--sizes"),
        (["sweep", "-n", "two"], "'-n'"),
        (["sweep", "--json", "no/such/folder.json"], "there is no folder"),
        (["sweep", "--scripts", sys.executable], "is a file"),
        (["replay", "rp1-sqaafemwcaafocqsagae3kpogx"], "mistyped"),
    ],
)
def test_the_command_exits_2_with_one_message_and_no_traceback(arguments, message):
    result = rankproof(*arguments, with_json=False)
    assert (result.status, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr
