import ast
import subprocess
import sys

from support.command import ROOT

import rankproof

SOURCE = ROOT / "src" / "rankproof"
AREAS = {"collectives", "gradients", "checkpoints", "contracts"}
LAYERS = [{"cli", "__main__", "__init__", "testing"}, {"report"}, AREAS, {"distributed"}, {"backends", "launch"}]
FRAMEWORKS = {"torch", "mlx", "jax", "mpi4py"}


def imports():
    for path in SOURCE.rglob("*.py"):
        home = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((home, alias.name.split("."), path) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module:
                yield home, node.module.split("."), path


def depth(name):
    return next((number for number, layer in enumerate(LAYERS) if name in layer), len(LAYERS))


def test_no_layer_imports_a_higher_one_and_no_area_another():
    for home, module, path in imports():
        if module[0] == "rankproof" and len(module) > 1 and module[1] != home:
            assert depth(module[1]) >= depth(home), (path, module)
            assert not {home, module[1]} <= AREAS, (path, module)


def test_only_back_ends_and_the_gradient_check_import_a_framework():
    assert {home for home, module, _ in imports() if module[0] in FRAMEWORKS} <= {"backends", "launch", "gradients"}


def test_the_whole_public_surface_loads_without_a_framework():
    code = "import sys, rankproof; [getattr(rankproof, name) for name in rankproof.__all__]; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert FRAMEWORKS.isdisjoint(loaded)
    assert {"sweep", "audit", "reduce_slots", "assemble_shards", "replica_mean", "preflight"} <= set(rankproof.__all__)
