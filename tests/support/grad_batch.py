"""Checks many scripts after one import of torch, which takes far longer than checking a small script does.

As a program it reads a JSON list of Options' fields, and writes each report into a folder.
"""

import json
import os
import subprocess
import sys
import tempfile
import traceback
from importlib import import_module
from pathlib import Path


def check_all(jobs, env=None, memory=0, timeout=1500):
    """`jobs` maps any key to Options' fields. Returns the reports by those keys. `memory` fakes the free bytes.

    A job may also have `prepare`: source code that runs before it and for it alone, to plant a fault or a stand-in.
    """
    with tempfile.TemporaryDirectory() as folder:
        ran = subprocess.run(
            [sys.executable, "-P", __file__, folder, str(memory)],
            input=json.dumps(list(jobs.values()), default=str),
            cwd=folder,
            env=env,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert ran.returncode == 0, ran.stderr[-5000:]
        return {key: json.loads(Path(folder, f"{index}.json").read_text()) for index, key in enumerate(jobs)}


def kinds(report, field="findings"):
    return [finding["kind"] for finding in report[field]]


def passed(report):
    return {check["name"] for check in report["checks"] if check["status"] == "passed"}


def main(folder, memory):
    from rankproof.gradients.api import Options, check_script
    from rankproof.progress import Progress
    from rankproof.report.saving import save_report

    if memory:
        import_module("rankproof.gradients.job.runs").available_memory = lambda: memory

    class Saving(Progress):
        def finish(self, report):
            save_report(Path(folder, f"{index}.json"), report)

    for index, fields in enumerate(json.load(sys.stdin)):  # noqa: B007
        prepare = fields.pop("prepare", None)
        if prepare is None:
            check_script(Options(**fields), Saving())
            continue
        import_module("torch._dynamo")
        if pid := os.fork():
            assert os.waitpid(pid, 0)[1] == 0, prepare
            continue
        try:
            exec(prepare, {})
            check_script(Options(**fields), Saving())
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
