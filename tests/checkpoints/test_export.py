import errno
import json
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from support.checkpoints import (
    SOUND,
    copy_of,
    edited_json,
    flip,
    read_tensors,
    sample,
    split_safetensors,
    truth,
    write_arrays,
    write_shard,
)
from support.command import rankproof as run

from rankproof import UsageError, audit, diff, export
from rankproof.checkpoints.api import seal
from rankproof.checkpoints.casts import cast
from rankproof.checkpoints.dtypes import BY_NAME

LLAMA = sample("hf_sharded")
WEIGHTS = {
    name: np.frombuffer(content, {"F32": np.float32, "BF16": ml_dtypes.bfloat16}[dtype]).reshape(shape).astype("f4")
    for name, (dtype, shape, content) in truth("hf_sharded").items()
}
MOMENTS = {f"state.{name}.exp_avg": values / 9 for name, values in WEIGHTS.items()}


def prefixed(prefix, arrays):
    return {prefix + name: values for name, values in arrays.items()}


def save(folder, arrays):
    """As two ranks would, each with half of every tensor's last axis."""
    folder.mkdir()
    for rank in (0, 1):
        boxes = {}
        for name, full in arrays.items():
            halves = np.array_split(full, 2, -1)
            boxes[name] = [0] * (full.ndim - 1) + [rank * halves[0].shape[-1]], halves[rank]
        write_shard(folder, rank + 1, boxes)
    return folder


@pytest.fixture
def training(tmp_path):
    return save(tmp_path / "step", prefixed("app.model.", WEIGHTS) | prefixed("app.optim.", MOMENTS))


@pytest.fixture
def base(tmp_path):
    (folder := tmp_path / "base").mkdir()
    shutil.copy(LLAMA / "config.json", folder)
    return folder


@pytest.fixture
def out(tmp_path):
    """In a folder of its own, so that anything left beside it shows."""
    (tmp_path / "exports").mkdir()
    return tmp_path / "exports" / "model"


def tensors_in(folder):
    return {name: entry for file in folder.glob("*.safetensors") for name, entry in read_tensors(file).items()}


def as_stored(arrays, code="F32", dtype=np.float32):
    return {name: (code, list(values.shape), values.astype(dtype).tobytes()) for name, values in arrays.items()}


@pytest.mark.parametrize("name", SOUND)
def test_every_writers_checkpoint_exports_bit_for_bit(name, out):
    assert export(sample(name), out, select="", max_shard_size="4KiB").verdict == "pass"
    assert tensors_in(out) == truth(name)


def test_the_model_is_selected_cast_and_sharded_with_an_index(training, base, out):
    report = export(training, out, select="app.model.", config=base, dtype="fp16", max_shard_size=2000)
    assert tensors_in(out) == as_stored(WEIGHTS, "F16", np.float16)
    files = {file.name: read_tensors(file) for file in sorted(out.glob("*.safetensors"))}
    assert list(files) == [f"model-{at + 1:05}-of-{len(files):05}.safetensors" for at in range(len(files))]
    sizes = [sum(len(content) for *_, content in held.values()) for held in files.values()]
    assert len(files) > 1 and max(sizes) <= 2000
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == {name: file for file, held in files.items() for name in held}
    assert index["metadata"]["total_size"] == sum(sizes) == report.exported_bytes
    assert json.loads((out / "config.json").read_text()) == json.loads((base / "config.json").read_text()) | {
        "dtype": "float16"
    }
    assert (report.written, report.exported_files) == (str(out), tuple(sorted(os.listdir(out))))
    assert (audit(out).verdict, audit(out).warnings) == ("pass", ())


def test_bfloat16_is_rounded_as_its_own_library_does():
    upper = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    numbers = (upper | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).view(np.float32)
    ours = cast(numbers.view("V4"), BY_NAME["float32"], BY_NAME["bfloat16"]).view(ml_dtypes.bfloat16)
    with np.errstate(all="ignore"):
        theirs = numbers.astype(ml_dtypes.bfloat16)
        assert ((ours.view(np.uint16) == theirs.view(np.uint16)) | (np.isnan(ours) & np.isnan(theirs))).all()


def test_a_cast_leaves_integers_and_float8_alone_and_never_overflows(tmp_path, out):
    arrays = {"w": np.float32([1, -np.inf]), "ids": np.arange(3), "q": np.ones(2, ml_dtypes.float8_e4m3fn)}
    write_arrays(tmp_path / "model.safetensors", arrays | {"large": np.float32([1, 7e4])}, {"format": "mlx"})
    (found,) = export(tmp_path / "model.safetensors", out, dtype="float16").findings
    assert (found.tensor, os.listdir(out.parent)) == ("large", [])
    export(tmp_path / "model.safetensors", out, dtype="float16", exclude="large")
    assert {name: entry[0] for name, entry in tensors_in(out).items()} == {"w": "F16", "ids": "I64", "q": "F8_E4M3"}
    assert split_safetensors(out / "model.safetensors")[0]["__metadata__"] == {"format": "mlx"}


def test_model_and_optimizer_together_are_refused_with_their_prefixes(training, out, tmp_path):
    prefixes = r"app\.model\. \(39 tensors\), app\.optim\. \(39 tensors, optimizer\).*--select app\.model\."
    for select in (None, "app."):
        with pytest.raises(UsageError, match=prefixes):
            export(training, out, select=select)
    with pytest.raises(UsageError, match=r"no name .* app\.model\. \(39 tensors\)"):
        export(training, out, select="model.")
    flat = save(tmp_path / "flat", WEIGHTS | prefixed("optimizer.", MOMENTS))
    with pytest.raises(UsageError, match=r"--exclude optimizer\."):
        export(flat, out)
    export(flat, out, exclude=["optimizer."])
    assert tensors_in(out) == as_stored(WEIGHTS)


@pytest.mark.parametrize("prefix", ["model.", "app.model.", "state_dict."])
def test_a_model_under_a_key_is_not_exported_under_names_that_would_load_nothing(prefix, base, out, tmp_path):
    with pytest.raises(UsageError, match=f"give --select {prefix} to cut"):
        export(save(tmp_path / "step", prefixed(prefix, WEIGHTS)), out, config=base)


def test_what_wrappers_put_into_names_is_cut_out(base, out, tmp_path):
    wrapped = {name.replace(".mlp", "._checkpoint_wrapped_module.mlp"): values for name, values in WEIGHTS.items()}
    report = export(save(tmp_path / "step", prefixed("_orig_mod.module.", wrapped)), out, config=base)
    assert (tensors_in(out), report.warnings) == (as_stored(WEIGHTS), ())


@pytest.mark.parametrize("change", [{"num_hidden_layers": 5}, {"hidden_size": 64}, {"vocab_size": 32000}])
def test_tensors_that_contradict_the_config_are_not_written(change, training, base, out):
    with edited_json(base / "config.json") as config:
        config |= change
    report = export(training, out, select="app.model.", config=base)
    assert (report.exit_status, {found.kind for found in report.findings}) == (1, {"config"})
    assert (report.written, os.listdir(out.parent)) == (None, [])


def test_a_given_config_takes_the_place_of_a_wrong_one_in_the_checkpoint(base, out, tmp_path):
    folder = copy_of("hf_sharded", tmp_path)
    with edited_json(folder / "config.json") as config:
        config["num_hidden_layers"] = 9
    assert export(folder, out).exit_status == 1
    assert export(folder, out, config=base / "config.json").exit_status == 0


def test_the_loaders_files_are_copied_and_no_others(base, out):
    wanted = ["tokenizer.model", "merges.txt", "chat_template.jinja", "additional_chat_templates/tools.jinja"]
    (base / "additional_chat_templates").mkdir()
    for name in (*wanted, "optimizer.pt", "training_args.bin", "pytorch_model.bin", "train.py", "notes.txt"):
        (base / name).write_text(name)
    (base / "tokenizer_config.json").write_text('{"name": "é"}', encoding="utf-8-sig")
    (base / "blob").write_text("{}")
    (base / "tokenizer.json").symlink_to("blob")
    report = export(LLAMA, out, config=base)
    others = ["config.json", "model.safetensors", "tokenizer_config.json", "tokenizer.json"]
    assert set(report.exported_files) == {*wanted, *others}
    assert [(out / name).read_text() for name in wanted] == wanted
    assert (out / "config.json").read_bytes() == (base / "config.json").read_bytes()
    assert (out / "tokenizer_config.json").read_bytes() == '{"name": "é"}'.encode()
    assert not (out / "tokenizer.json").is_symlink()
    with edited_json(base / "config.json") as config:
        config["auto_map"] = {"AutoModel": "train.Model"}
    assert "train.py" in export(LLAMA, out.with_name("custom"), config=base).exported_files


def test_the_weights_are_named_for_the_configs_loader(base, out, tmp_path):
    step = save(tmp_path / "step", {"a.lora_A.weight": np.ones((2, 4)), "a.lora_B.weight": np.eye(4)})
    assert [found.kind for found in export(step, out).warnings] == ["config"]
    (base / "config.json").write_text('{"_class_name": "UNet2DModel"}')
    assert "diffusion_pytorch_model.safetensors" in export(step, out.with_name("unet"), config=base).exported_files
    (base / "config.json").rename(base / "adapter_config.json")
    report = export(step, out.with_name("lora"), config=base, max_shard_size=1)
    assert report.exported_files == ("adapter_config.json", "adapter_model.safetensors")


def test_bad_arguments_and_folders_that_are_not_free_are_refused(base, out, tmp_path, monkeypatch):
    folder, orbax = copy_of("hf_sharded", tmp_path), copy_of("orbax_zarr2", tmp_path)
    seal(folder)
    (tmp_path / "link").symlink_to(folder)
    (base / "cut.json").write_text('{"model_type": ')
    (base / "gptq.json").write_text('{"quantization_config": {"bits": 4}}')
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.chdir(out.parent)
    for target, options, reason in [
        (folder, {}, "give a new or an empty folder"),
        (tmp_path / "link", {}, "give a new or an empty folder"),
        (folder / "config.json", {}, "a file is in the way"),
        (folder / "new", {}, "would break the seal"),
        (out / "deeper", {}, "there is no folder"),
        (out.parent, {}, "the current folder"),
        ("memory://model", {}, "a local path"),
        (out, {"dtype": "int8"}, "unknown dtype"),
        (out, {"max_shard_size": 0}, "above 0"),
        (out, {"max_shard_size": "much"}, "not a size"),
        (out, {"select": 3}, "select must be a string"),
        (out, {"config": orbax}, r"holds no config\.json"),
        (out, {"config": base / "cut.json"}, "not valid JSON"),
        (out, {"config": base / "gptq.json", "dtype": "bf16"}, "quantized"),
    ]:
        with pytest.raises(UsageError, match=reason):
            export(folder, target, **options)
    with pytest.raises(UsageError, match="a part of the checkpoint"):
        export(orbax, orbax / "new")
    assert sorted(tmp_path.rglob("*")) == before


def test_a_folder_inside_an_unsealed_checkpoint_leaves_that_as_it_was(tmp_path):
    folder = copy_of("dcp_even", tmp_path)
    assert export(folder, folder / "hf").verdict == "pass"
    assert diff(folder, folder / "hf").verdict == "pass"


@pytest.fixture(params=["unnamed", "named"])
def drafts(request, monkeypatch):
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


def test_an_empty_folder_is_filled_and_keeps_its_permissions(out, drafts):
    out.mkdir(0o750)
    export(LLAMA, out)
    assert (os.listdir(out.parent), stat.S_IMODE(out.stat().st_mode)) == (["model"], 0o750)
    assert tensors_in(out) == truth("hf_sharded")


def test_damage_found_last_leaves_nothing(out, tmp_path, drafts):
    folder = copy_of("dcp_even", tmp_path)
    flip(folder / "__3_0.distcp", 8000)
    assert (export(folder, out, max_shard_size=100).exit_status, os.listdir(out.parent)) == (1, [])


@pytest.mark.parametrize("call", ["pwrite", "fsync", "replace", "rename"])
def test_a_disk_that_fails_at_any_step_leaves_nothing(call, out, drafts, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, call, fail)
    with pytest.raises(UsageError, match=f"cannot write {out}: No space left"):
        export(LLAMA, out, max_shard_size=4000)
    assert os.listdir(out.parent) == []


def test_every_file_is_on_the_disk_before_the_folder_has_its_name(out, monkeypatch):
    synced = {False: set(), True: set()}
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced[out.exists()].add(os.fstat(descriptor).st_ino))
    export(LLAMA, out, max_shard_size=4000)
    assert synced == {False: {path.stat().st_ino for path in (out, *out.iterdir())}, True: {out.parent.stat().st_ino}}


def test_a_kill_leaves_nothing(out):
    code = "import os, sys, rankproof; os.fsync = lambda _: os.kill(os.getpid(), 9); rankproof.export(*sys.argv[1:])"
    assert subprocess.run([sys.executable, "-c", code, LLAMA, out]).returncode == -signal.SIGKILL
    assert os.listdir(out.parent) == [] if sys.platform == "linux" else not out.exists()


def test_more_shards_than_the_soft_limit_of_open_files_are_written(out, tmp_path, monkeypatch):
    write_arrays(tmp_path / "model.safetensors", {f"w{number}": np.float32([number]) for number in range(300)})
    monkeypatch.setattr(os, "fsync", lambda _: None)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert len(export(tmp_path / "model.safetensors", out, max_shard_size=4).exported_files) == 301
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_memory_does_not_grow_with_a_tensor(out, tmp_path):
    folder = save(tmp_path / "step", {"w": np.zeros((2048, 8192), np.float32)})
    tracemalloc.start()
    try:
        assert export(folder, out, dtype="bfloat16").verdict == "pass"
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    finally:
        tracemalloc.stop()


def test_the_command_as_its_user_runs_it(training, base, out):
    arguments = [training, out, "--select", "app.model.", "--config", base, "--dtype", "bfloat16"]
    out.mkdir()
    for report in (base / "config.json", out / "report.json"):
        result = run("export", *arguments, "--json", report, with_json=False)
        assert (result.status, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    result = run("export", *arguments, "--max-shard-size", "4KB")
    assert (result.status, result.report["exported_tensors"]) == (0, len(WEIGHTS))
    assert tensors_in(out) == as_stored(WEIGHTS, "BF16", ml_dtypes.bfloat16)
