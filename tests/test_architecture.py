"""The shape of the source: what may import what, and what may be named where."""

import ast
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter

from support.command import ROOT

import rankproof
from rankproof.backends.catalog import CATALOG

SOURCE = ROOT / "src" / "rankproof"
AREAS = {"collectives", "gradients", "checkpoints", "contracts", "traffic"}
LAYERS = [
    {"cli", "__main__", "__init__", "guarding", "testing"},
    {"report", *AREAS},
    {"distributed", "interception"},
    {"backends", "aggregate"},
    {"jobs"},
    {"comm"},
    {"model", "progress", "typechecks"},
]
FRAMEWORKS = {"torch", "mlx", "jax", "mpi4py"}
TREES = {path.relative_to(SOURCE).with_suffix("").parts: ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}


def nodes(kind):
    return [(module, node) for module, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, kind)]


def imports():
    """Pairs of a module and what it imports, anywhere in it, each as the parts of a dotted name."""
    for module, node in nodes(ast.Import):
        yield from ((module, tuple(alias.name.split("."))) for alias in node.names)
    for module, node in nodes(ast.ImportFrom):
        assert node.level == 0, module
        yield from ((module, (*node.module.split("."), alias.name)) for alias in node.names)


def own_imports():
    return [(module, imported[1:]) for module, imported in imports() if imported[0] == "rankproof"]


def depth(name):
    return next((number for number, layer in enumerate(LAYERS) if name in layer), len(LAYERS))


def test_no_layer_imports_a_higher_one_and_no_area_another_or_the_views():
    for module, imported in own_imports():
        if module[0] != imported[0]:
            assert depth(imported[0]) >= depth(module[0]), (module, imported)
            assert not {module[0], imported[0]} <= LAYERS[1], (module, imported)


def test_no_folders_or_modules_import_each_other_in_a_cycle_at_any_depth():
    needs = defaultdict(set)
    for module, imported in own_imports():
        parting = next((at for at, pair in enumerate(zip(module, imported, strict=False)) if len({*pair}) > 1), None)
        if parting is not None:
            needs[module[: parting + 1]].add(imported[: parting + 1])
    assert len([*TopologicalSorter(needs).static_order()]) > len(LAYERS)


def test_only_a_back_ends_folder_and_the_checks_of_scripts_import_a_framework():
    homes = {
        module[:2] if module[0] == "backends" else module[0] for module, name in imports() if name[0] in FRAMEWORKS
    }
    assert homes == {
        "gradients",
        "interception",
        "traffic",
        *(("backends", name) for name in ("jax", "mlx", "mpi", "torch")),
    }


def test_nothing_outside_the_back_ends_spells_a_back_ends_name():
    # JAX is also a package that jobs and contracts look for.
    names = CATALOG.keys() - {"jax"}
    spelt = [module for module, node in nodes(ast.Constant) if node.value in names]
    # The stand-in for GPUs translates torch's own names, as a user's script gives them.
    assert [module for module in spelt if module[0] != "backends" and "stand_in" not in module] == []


def test_only_the_job_runtime_starts_or_kills_a_process_that_outlives_a_call():
    calls = {"Popen", "fork", "killpg", "waitpid"}
    owners = {module[0] for module, node in nodes(ast.Attribute) if node.attr in calls and _is_on_module(node)}
    assert owners == {"jobs"}


def _is_on_module(attribute):
    return isinstance(attribute.value, ast.Name) and attribute.value.id in ("os", "subprocess")


def test_a_class_name_means_one_thing():
    homes = defaultdict(list)
    for module, node in nodes(ast.ClassDef):
        homes[node.name.lstrip("_")].append(module)
    # Released names keep the first two. A sweep and a checkpoint know different dtypes, and different facts of each.
    assert {name for name, modules in homes.items() if len(modules) > 1} <= {"Options", "Rank", "DType"}


def test_the_whole_public_surface_loads_without_a_framework():
    code = "import sys, rankproof; [getattr(rankproof, name) for name in rankproof.__all__]; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert FRAMEWORKS.isdisjoint(loaded)
    assert {"sweep", "audit", "reduce_slots", "assemble_shards", "replica_mean", "preflight"} <= set(rankproof.__all__)
