"""The same kinds beneath torch, whose all_reduce works in place, planted by wrapping its functions at import."""

import os

from support.command import rankproof

WRAPPER = """
import os

if "RANK" in os.environ:
    import torch.distributed as dist

    all_reduce, all_gather = dist.all_reduce, dist.all_gather

    def skips_the_tail(tensor, *args, **kwargs):
        return all_reduce(tensor[:-1] if tensor.nbytes > 4096 else tensor, *args, **kwargs)

    def exchanges_two_regions(tensors, *args, **kwargs):
        return all_gather(tensors[::-1] if dist.get_rank() == 1 else tensors, *args, **kwargs)

    dist.all_reduce, dist.all_gather = skips_the_tail, exchanges_two_regions
"""


def test_two_faults_in_one_run_are_two_findings(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WRAPPER)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    flags = ["--backend", "gloo", "--profile", "quick", "--max-size", "16KiB", "--dtypes", "int32,float32"]
    flags += ["--ops", "all_reduce,all_gather,broadcast"]
    result = rankproof("sweep", *flags, env={"PYTHONPATH": path})
    found = {(each["op"], each["kind"], each["count"], tuple(each["ranks"])) for each in result.findings}
    assert found == {("all_reduce", "unwritten", 1025, (0, 1)), ("all_gather", "misplaced", 1, (1,))}, result
