"""The sample checkpoints, and ways to edit their files that owe nothing to the code under test."""

import json
import os
import pickle
import shutil
import sys
import types
import zipfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

SAMPLES = Path(__file__).parents[1] / "checkpoints" / "samples"
SOUND = sorted(path.name for path in (SAMPLES / "sound").iterdir() if path.is_dir())
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"4d7a" * 16 + b"\nsize 12345\n"


def sample(name):
    return SAMPLES / "sound" / name / ("7" if name == "orbax_manager" else "")


def copy_of(name, parent):
    return Path(shutil.copytree(sample(name), parent / name))


def truth(name):
    return read_tensors(SAMPLES / "sound" / f"{name}.truth.safetensors")


def kinds(report):
    return {finding.kind for finding in report.findings}


def read_tensors(path):
    """Each name's dtype, shape and bytes."""
    header, data = split_safetensors(path)
    header.pop("__metadata__", None)
    return {
        name: (entry["dtype"], entry["shape"], data[slice(*entry["data_offsets"])]) for name, entry in header.items()
    }


def split_safetensors(path):
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def write_safetensors(path, header, data):
    text = json.dumps(header, separators=(",", ":")).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_tensors(path, tensors, metadata=None):
    header, data = {"__metadata__": metadata} if metadata else {}, b""
    for name, (dtype, shape, content) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(content)]}
        data += content
    write_safetensors(path, header, data)


_CODES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3"}
_CODES |= {"int64": "I64", "int32": "I32", "int8": "I8"}


def write_arrays(path, arrays, metadata=None):
    tensors = {name: (_CODES[array.dtype.name], list(array.shape), array.tobytes()) for name, array in arrays.items()}
    write_tensors(path, tensors, metadata)


def write_shard(folder, rank, boxes):
    """One rank's DCP safetensors file, from each name's offsets and float32 values."""
    info = {name: {"saved_offsets": list(offsets)} for name, (offsets, _) in boxes.items()}
    tensors = {name: ("F32", list(part.shape), np.float32(part).tobytes()) for name, (_, part) in boxes.items()}
    path = folder / f"shard-{rank:05}-model-00001-of-00001.safetensors"
    write_tensors(path, tensors, {"DCP_SHARDING_INFO": json.dumps(info)})


def overwrite(path, at, content):
    with path.open("r+b") as file:
        file.seek(at)
        file.write(content)


def flip(path, at, bit=0):
    overwrite(path, at, bytes([path.read_bytes()[at] ^ (1 << bit)]))


def exchange(first, second):
    content = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(content)


@contextmanager
def edited_json(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


def rewrite_zip(path, change):
    """Passes each entry through `change(name, content)`, and stores it with a right CRC."""
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, change(name.partition("/")[2], content))


class _StandIn:
    """Pickles as it was unpickled. An object's fields are in `state`."""

    state = None

    def __new__(cls, *args):
        made = super().__new__(cls)
        made.args = args
        return made

    def __setstate__(self, state):
        self.state = state

    def __reduce__(self):
        return type(self), self.args, self.state


@contextmanager
def edited_metadata(path):
    """The fields of a DCP metadata file, without the seconds that importing torch takes."""
    modules = {}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            home = vars(modules.setdefault(module, types.ModuleType(module)))
            return home.setdefault(name, type(name, (_StandIn,), {"__module__": module}))

    with path.open("rb") as file:
        metadata = Unpickler(file).load()
    yield metadata.state
    with mock.patch.dict(sys.modules, modules):
        content = pickle.dumps(metadata)
    path.write_bytes(content)


def resized(size, *numbers):
    return type(size)(tuple(numbers))


def blamed(report):
    return [(finding.kind, finding.file) for finding in report.findings]


def cut(path, share=0.5):
    os.truncate(path, int(path.stat().st_size * share))


def trainer_step(folder, step=3):
    """A Trainer's checkpoint: the files of a real one, with an optimizer that is whole."""
    import torch

    shutil.copytree(SAMPLES / "unusable" / "trainer_optimizer_cut", folder, dirs_exist_ok=True)
    moments = {number: {"step": torch.tensor(float(step)), "exp_avg": torch.arange(999.0)} for number in range(3)}
    torch.save({"state": moments, "param_groups": [{"lr": 0.1}]}, folder / "optimizer.pt")
    with edited_json(folder / "trainer_state.json") as state:
        state["global_step"] = step
    return folder
