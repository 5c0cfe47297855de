"""Makes the calls that a back end's capabilities rule out, to learn whether the library really refuses them."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from rankproof.backends.catalog import open_backend, traits_of
from rankproof.backends.protocol import library_exception, why_malformed
from rankproof.collectives.options import Options
from rankproof.collectives.payload.messages import Payload
from rankproof.collectives.plan.axes import all_data, all_forms
from rankproof.collectives.run.buffers import CallBuffers
from rankproof.collectives.run.memory import HostMemory
from rankproof.collectives.verdict.findings import name_case
from rankproof.model.cases import OPS, Case

COUNT = 36


def excluded(backend):
    """By reason, the cases that are ruled out although they would run if one setting were the plain one."""
    found = defaultdict(list)
    for op in OPS:
        plain = Case(op, "float32", COUNT, "sum" if "reduce" in op else None)
        data = [dict(row) for row in all_data(op, Options()) if dict(row)["values"] == "whole"]
        forms = [dict(row) for row in all_forms(op, backend) if dict(row)["mode"] == "blocking"]
        cases = [replace(plain, **row, api=api) for row in data for api in backend.apis(op)]
        cases += [replace(plain, **row) for row in forms if _unusual(plain, row) <= 1]
        for case in cases:
            if not why_malformed(case, backend) and (reason := backend.why_unsupported(case)):
                found[reason].append(case)
    return found


def _unusual(plain, form):
    return sum(value != getattr(plain, name) for name, value in form.items() if name != "api")


def has_dtype(backend, case, reason):
    """Whether the case's dtype is no second reason to leave it out."""
    return backend.why_unsupported(Case("all_gather", case.dtype, COUNT)) in (None, reason)


def attempt(backend, case):
    memory = HostMemory()
    buffers = CallBuffers(
        memory, 0, Payload(case, 0, backend.size), backend.rank, in_place=backend.works_in_place(case)
    )
    memory.reserve(buffers.stop)
    try:
        with backend.bind([buffers.open()]) as call:
            buffers.fill(0)
            call()
    except Exception as error:
        if library_exception(error) is None:
            raise
        return f"raised {error!r}"[:150]
    return "right" if buffers.is_right() else "wrong"


def outcomes(name, folder, reasons):
    """For each reason that matches, what came of each of its cases on either rank."""
    argv = [sys.executable, __file__, name, str(folder), reasons]
    commands = traits_of(name).local_commands(2, argv, folder)
    for rank in [subprocess.Popen(command.argv, env=command.environ) for command in commands]:
        assert rank.wait(120) == 0
    first, second = (json.loads((folder / f"{rank}.json").read_text()) for rank in range(2))
    return {reason: {case: {first[reason][case], second[reason][case]} for case in first[reason]} for reason in first}


if __name__ == "__main__":
    name, folder, reasons = sys.argv[1:]
    backend = open_backend(name, 5)
    chosen = {reason: cases for reason, cases in excluded(backend).items() if re.fullmatch(reasons, reason)}
    found = {
        reason: {name_case(case): attempt(backend, case) for case in cases if has_dtype(backend, case, reason)}
        for reason, cases in chosen.items()
    }
    Path(folder, f"{backend.rank}.json").write_text(json.dumps(found))
    backend.close()
