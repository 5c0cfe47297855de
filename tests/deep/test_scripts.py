"""Scripts of faults planted beneath MPICH."""

import os

import pytest
from support.command import rankproof
from support.scripts import run_script
from support.shim import plant

from rankproof.collectives.evidence import Trial
from rankproof.collectives.scripts.attach import attach_scripts
from rankproof.collectives.tokens import Replay, encode
from rankproof.model.cases import Case
from rankproof.model.report import Counts
from rankproof.model.sweep import Library, SweepFinding, SweepReport

FLAGS = ("--backend", "mpi", "--ops", "all_reduce", "--dtypes", "int32", "--reduce", "sum", "--sizes", 400)
FLAGS += ("--explain-time", 1)


@pytest.mark.parametrize("fault", ["bit", "stale", "overrun", "hang", "crash"])
@pytest.mark.slow_except("bit")
def test_a_script_exits_with_1_while_the_fault_is_there_and_0_once_it_is_gone(fault, tmp_path):
    planted = plant(fault, rank=1)
    pace = () if fault == "bit" else ("--pace", "steady")
    finding = rankproof("sweep", *FLAGS, *pace, "--timeout", 3 if fault == "hang" else 30, env=planted).findings[0]
    script = finding["script"]
    assert sum(bool(line) and not line.startswith("#") for line in script.splitlines()) < 80
    impatient = script.replace("TIMEOUT = 30", "TIMEOUT = 2")
    assert run_script(impatient if fault == "hang" else script, tmp_path, env=os.environ | planted).returncode == 1
    assert run_script(script, tmp_path).returncode == 0


@pytest.mark.parametrize("backend", ["nccl", "mlx-jaccl", "mlx-jaccl-ring"])
def test_a_librarys_words_stay_inside_the_comment(backend):
    token = encode(Replay(backend, 2, (Trial(Case("reduce_scatter", "bfloat16", 8, "sum"), 2),)))
    finding = SweepFinding(kind="error", summary='raised """\rimport evil\nimport evil\0', replay=token)
    report = SweepReport(
        verdict="fail",
        summary="",
        counts=Counts(),
        findings=(finding,),
        backend=backend,
        ranks=2,
        profile="deep",
        seed=0,
        libraries=(Library(backend, "1"),),
    )
    code = compile(attach_scripts(report).findings[0].script, "script", "exec")
    assert "evil" not in code.co_names and "check" in code.co_names
