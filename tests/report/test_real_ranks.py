"""Reports that real ranks wrote, through to the exit status."""

import json
import signal

import pytest
from support.command import BIN, Running
from support.reports import run_report


@pytest.mark.slow
def test_ranks_that_lose_rank_0_still_give_a_verdict(tmp_path):
    flags = ("--backend", "mpi", "--ops", "all_reduce", "--sizes", "4KiB", "--duration", "2m", "--timeout", "3")
    job = Running(
        "sweep", *flags, "--json", tmp_path / "out.json", launcher=(BIN / "mpiexec", "-n", 4), with_json=False
    )
    try:
        next(line for line in job.process.stderr if "%" in line)
        # The last rank would report in rank 0's place.
        for process in [each for each in job.processes() if each.environ().get("PMI_RANK") in ("0", "3")]:
            process.send_signal(signal.SIGSTOP)
    finally:
        job.wait()
    assert list(tmp_path.glob("out.rank*.json"))
    result = run_report(tmp_path / "out.json", "--json", tmp_path / "merged.json")
    merged = json.loads((tmp_path / "merged.json").read_text())
    assert (result.status, merged["never_reported"]) == (1, [0, 3])
    assert [(each["kind"], each["missing"]) for each in merged["findings"]] == [("hang", [0])]
