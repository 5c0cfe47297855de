"""An exception in rankproof's own code reaches the caller as it is, and is never taken for damage."""

import pytest
from support.checkpoints import copy_of

from rankproof import UsageError
from rankproof.checkpoints.api import audit, merge, seal


@pytest.mark.parametrize("error", [KeyError, IndexError, TypeError, ValueError])
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("dcp_even", "containers.pickles._call"),
        ("ds_zero2", "containers.pickles._set_items"),
        ("hf_sharded", "containers.values._without_repeats"),
        ("orbax_zarr2", "formats.orbax._cuts"),
        ("orbax_ocdbt", "containers.ocdbt.check_name"),
        ("dcp_six_zstd", "containers.zstd._Source.read"),
        ("dcp_even", "stream.scan.count_non_finite"),
    ],
)
def test_a_planted_bug_is_no_finding_and_leaves_no_output(name, function, error, tmp_path, monkeypatch):
    def fail(*args):
        raise error("planted")

    folder = copy_of(name, tmp_path)
    before = set(tmp_path.rglob("*"))
    monkeypatch.setattr(f"rankproof.checkpoints.{function}", fail)
    for command in (audit, seal, lambda path: merge(path, tmp_path / "out.safetensors")):
        with pytest.raises(error, match="planted"):
            command(folder)
    assert set(tmp_path.rglob("*")) == before


def test_an_index_that_tensorstore_lacks_the_resources_to_read_is_not_damaged(tmp_path, monkeypatch):
    def fail(*args):
        raise ValueError("RESOURCE_EXHAUSTED: Too many open files")

    monkeypatch.setattr("tensorstore.ocdbt.dump", fail)
    with pytest.raises(UsageError, match="resource exhausted"):
        audit(copy_of("orbax_ocdbt", tmp_path))
