"""A replay writes nothing through safetensors, and does not need it."""

import subprocess
import sys

import pytest

pytest.importorskip("torch")

PROTECT = """
import pathlib
from rankproof.gradients.watch.outputs import protect_outputs
protect_outputs(pathlib.Path("scratch").absolute(), print)
"""
SAVE = "import numpy, safetensors.numpy; safetensors.numpy.save_file({'w': numpy.ones(1)}, 'model.safetensors')"


@pytest.mark.parametrize(
    "code",
    [f"import sys; sys.modules['safetensors'] = None{PROTECT}open('log', 'w').close()", PROTECT + SAVE],
    ids=["absent", "present"],
)
def test_outputs_are_protected_with_and_without_safetensors(code, tmp_path):
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert [path.name for path in tmp_path.iterdir()] == ["scratch"]
