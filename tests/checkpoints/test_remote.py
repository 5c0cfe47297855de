"""Checkpoints in object storage, on rclone's S3 server on loopback."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import pytest
import s3fs
from support.checkpoints import blamed, copy_of, cut, flip, read_tensors, truth, write_arrays
from support.command import needs, rankproof

from rankproof import UsageError
from rankproof.checkpoints.api import audit, diff, export, merge, seal


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    """The folder that is served as `s3://bucket`."""
    rclone = shutil.which("rclone")
    needs(rclone and b" s3 " in subprocess.run([rclone, "serve", "-h"], capture_output=True).stdout, "rclone 1.65")
    root = tmp_path_factory.mktemp("s3")
    (root / "bucket").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
    flags = ["--addr", f"127.0.0.1:{port}", "--auth-key", "key,secret", "--dir-cache-time", "0s", "--config", ""]
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "key",
        "AWS_SECRET_ACCESS_KEY": "secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }
    command = [rclone, "serve", "s3", root, *flags]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server, pytest.MonkeyPatch.context() as patch:
        try:
            for name, value in settings.items():
                patch.setenv(name, value)
            while server.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            assert server.poll() is None
            yield root / "bucket"
        finally:
            server.terminate()


@pytest.fixture
def home(bucket, tmp_path):
    """A folder of this test's own in the bucket, and its URL."""
    (bucket / tmp_path.name).mkdir()
    return bucket / tmp_path.name, f"s3://bucket/{tmp_path.name}"


@pytest.fixture
def requests(monkeypatch):
    calls, call = [], s3fs.S3FileSystem._call_s3

    async def counted(self, method, *args, **options):
        calls.append((method, options.get("Range")))
        return await call(self, method, *args, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", counted)
    return calls


@pytest.mark.parametrize("name", ["dcp_fsdp2", "hf_sharded", "ds_zero3", "orbax_zarr3", "ranks_dtensor"])
def test_a_checkpoint_merges_from_a_url_as_from_a_disk(name, home, tmp_path):
    copy_of(name, home[0])
    assert merge(f"{home[1]}/{name}", tmp_path / "out").verdict == "pass"
    assert read_tensors(tmp_path / "out") == truth(name)
    assert diff(f"{home[1]}/{name}/", tmp_path / "out").verdict == "pass"


def test_a_run_is_audited_sealed_and_exported_in_the_bucket(home, tmp_path):
    folder, url = home
    for step in (5, 10):
        copy_of("hf_sharded", folder).rename(folder / f"step-{step}")
    cut(folder / "step-10" / "model-00002-of-00004.safetensors")
    result = rankproof("audit", url, "--latest-good")
    assert (result.status, result.stdout) == (0, f"{url}/step-5\n")
    assert export(f"{url}/step-5", tmp_path / "out").verdict == seal(f"{url}/step-5").verdict == "pass"
    flip(folder / "step-5" / "model-00001-of-00004.safetensors", 5000)
    assert blamed(audit(f"{url}/step-5")) == [("bit-flip", "model-00001-of-00004.safetensors")]


def test_reads_are_ranged_and_few(home, requests):
    folder, url = home
    write_arrays(folder / "model.safetensors", {f"w{at}": np.ones(10_000, np.float32) for at in range(500)})
    assert audit(f"{url}/model.safetensors").counts.passed == 500
    assert all(span for method, span in requests if method == "get_object") and 3 < len(requests) < 16
    requests.clear()
    copy_of("dcp_fsdp2", folder)
    assert audit(f"{url}/dcp_fsdp2").shards == 80
    assert len(requests) < 20


def test_a_wrong_url_or_key_gets_a_message(home):
    with pytest.raises(UsageError, match=r"there is no s3://bucket/.*/absent"):
        audit(f"{home[1]}/absent")
    copy_of("dcp_even", home[0])
    result = rankproof("audit", home[1], env={"AWS_SECRET_ACCESS_KEY": "wrong"})
    assert (result.status, result.stderr.count("\n")) == (2, 1) and "cannot read s3://bucket/" in result.stderr


def test_a_url_without_the_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(UsageError, match="pip install fsspec s3fs"):
        audit("s3://bucket/run")
