"""Orbax: a tree of zarr arrays, as folders or in an OCDBT store, by itself or as an item of a step's folder."""

import base64
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from math import prod
from typing import Any

from rankproof.checkpoints import limits
from rankproof.checkpoints.containers import values
from rankproof.checkpoints.containers.ocdbt import MANIFEST, OcdbtStore, StoredValue
from rankproof.checkpoints.description import Checkpoint, Format, Shape, Shard, Tensor
from rankproof.checkpoints.folder import Folder, check_name, missing_numbers
from rankproof.checkpoints.formats.zarr import ZarrArray, parse_array, read_chunk, unravel
from rankproof.checkpoints.results import BeyondLimit, DamageError, finding
from rankproof.errors import UsageError
from rankproof.text import some

_TREE = "_METADATA"
_STEP = "_CHECKPOINT_METADATA"
_SHARDING = "_sharding"
_STRINGS = "_strings.json"
_WRITES = "array_metadatas"
_TREE_HANDLERS = ("PyTreeCheckpointHandler", "StandardCheckpointHandler", "PyTreeHandler")
_ARRAYS = ("jax.Array", "np.ndarray", "scalar")


@dataclass
class _Tree:
    """What has been read so far of one saved tree, whose folder is `home`. `version` is zarr's."""

    home: str
    version: int = 2
    stores_all: bool = False
    """Chunks that equal the fill value were written too."""
    keys: dict[str, dict[str, StoredValue]] = field(default_factory=lambda: defaultdict(dict))
    """Where each stored key lies, by array and then by the key within it."""
    chunks: dict[str, Shape] = field(default_factory=dict)
    """The chunk shape that the writers noted for each array."""
    cuts: dict[str, Shape] = field(default_factory=dict)
    """Into how many equal parts the mesh cut each axis."""

    @property
    def header(self) -> str:
        return "zarr.json" if self.version == 3 else ".zarray"


def recognise(folder: Folder) -> bool:
    return folder.has(_STEP) or _is_tree(folder, "")


def _is_tree(folder: Folder, home: str) -> bool:
    return any(name in (_TREE, _SHARDING, _WRITES, MANIFEST) for name in folder.names(home))


def read(checkpoint: Checkpoint) -> None:
    """Read the tree in this folder, or each tree of a step's folder."""
    folder = checkpoint.folder
    checkpoint.format_name, checkpoint.anonymous = "Orbax", True
    homes = [""] if _is_tree(folder, "") else [f"{name}/" for name in folder.names() if _is_tree(folder, name)]
    if ".orbax-checkpoint-tmp" in folder.store.resolve().name:
        checkpoint.findings.append(
            finding("unfinished", "this is the temporary folder of a save that was not committed")
        )
    if folder.has(_STEP):
        checkpoint.members.add(_STEP)
        with checkpoint.reading(_STEP):
            step = values.read_json(folder, _STEP)
            if step.get("commit_timestamp_nsecs", 0) is None:
                raise DamageError("has no time of commit: the save did not finish", "unfinished")
            handlers = step.get("item_handlers")
            items = handlers.items() if isinstance(handlers, dict) else [(".", handlers)]
            for item, handler in items if homes != [""] else ():
                if isinstance(handler, str) and handler.endswith(_TREE_HANDLERS):
                    homes.append("" if item == "." else f"{check_name(item)}/")
    homes = sorted(set(homes))
    for home in homes:
        with checkpoint.reading(home + _TREE):
            _read_tree(checkpoint, _Tree(home), home.replace("/", ".") if len(homes) > 1 else "")
    checkpoint.blind_spots += ["most changed values (no checksum)", "a chunk from another step", "exchanged chunks"]


def _read_tree(checkpoint: Checkpoint, tree: _Tree, prefix: str) -> None:
    """Read one tree's arrays, and hold them against its list of leaves. `prefix` goes before their names."""
    folder, home = checkpoint.folder, tree.home
    if not folder.has(home + _TREE) and folder.has(f"{home}checkpoint"):
        raise UsageError(f"{folder.location / home} is from an Orbax too old to write {_TREE}; load and save it again")
    for name in folder.names(home):
        if folder.is_folder(home + name):
            checkpoint.members.update(folder.walk(home + name, limits.DIMENSIONS + 2))
        elif name in (_TREE, _SHARDING, _STRINGS, MANIFEST):
            checkpoint.members.add(home + name)
    fields = values.read_json(folder, home + _TREE)
    leaves = _read_leaves(fields)
    in_store = values.expect(fields.get("use_ocdbt", folder.has(home + MANIFEST)), bool, "use_ocdbt")
    tree.version = 3 if fields.get("use_zarr3") else 2
    tree.stores_all = bool(fields.get("store_array_data_equal_to_fill_value"))
    checkpoint.format_name = f"Orbax, zarr {tree.version}" + (" in OCDBT" if in_store else "")
    _read_writes(checkpoint, tree)
    _read_strings(checkpoint, home, [name for name, kind in leaves.items() if kind == "string"])
    if not in_store:
        _list_folders(checkpoint, tree, [name for name, kind in leaves.items() if kind != "string"])
    elif folder.has(home + MANIFEST) or set(leaves.values()) - {"string"}:
        _list_store(checkpoint, tree)
    for done, (name, kind) in enumerate(leaves.items()):
        folder.progress.update("reading the arrays' headers", done, len(leaves))
        if kind in _ARRAYS or name in tree.keys:
            header = tree.keys[name].get(tree.header)
            file = header.file if header else home + (MANIFEST if in_store else f"{name}/{tree.header}")
            with checkpoint.reading(file, tensor=prefix + name):
                checkpoint.tensors.append(_read_array(checkpoint, tree, name, prefix + name, in_store))
        elif kind != "string":
            checkpoint.unsupported += 1
            checkpoint.notes.append(f"{name} was saved by a custom handler ({kind[:50]}), and was not checked")
    for name in sorted((tree.keys.keys() | tree.chunks.keys()) - leaves.keys()):
        if in_store or name in tree.chunks or name in tree.cuts:
            summary = f"{name} was saved, but {home}{_TREE} does not list it, so it is never restored"
            checkpoint.findings.append(finding("gap", summary, file=home + _TREE, tensor=prefix + name))
        else:
            summary = f"the array {home}{name} is no part of this save, and no loader reads it"
            checkpoint.warnings.append(finding("leftover", summary, file=home + name))


def _read_leaves(fields: dict[str, Any]) -> dict[str, str]:
    """The kind of each stored leaf, by the name that it is stored under."""
    leaves = {}
    values.check_spelling(fields, ("use_ocdbt", "use_zarr3", "store_array_data_equal_to_fill_value"))
    for entry in values.take(fields, "tree_metadata", dict).values():
        keys = [values.expect(key, dict, "key_metadata").get("key") for key in values.take(entry, "key_metadata", list)]
        name = ".".join(str(key) if type(key) is int else values.expect(key, str, "key") for key in keys)
        value = values.take(entry, "value_metadata", dict)
        values.check_spelling([*value, value.get("value_type")], ("skip_deserialize", "write_shape", *_ARRAYS))
        for key in entry["key_metadata"]:
            values.take(key, "key_type", int)
        if not value.get("skip_deserialize"):
            leaves[check_name(name) if name else ""] = values.take(value, "value_type", str)
    return leaves


def _read_writes(checkpoint: Checkpoint, tree: _Tree) -> None:
    """Read the writers' notes of each array's chunk shape and sharding. Older versions note neither."""
    folder = checkpoint.folder
    for file in folder.walk(tree.home + _WRITES, 1):
        with checkpoint.reading(file):
            if file.rpartition("/")[2].startswith("process_"):
                for entry in values.take(values.read_json(folder, file), "array_metadatas", list):
                    noted = values.take(entry, "array_metadata", dict)
                    name = check_name(values.take(noted, "param_name", str) or ".")
                    tree.chunks["" if name == "." else name] = values.shape(noted.get("chunk_shape"), "chunk shape")
    if folder.has(file := tree.home + _SHARDING):
        with checkpoint.reading(file):
            for key, text in values.read_json(folder, file).items():
                sharding = values.parse_json(values.expect(text, str, "sharding"))
                with suppress(DamageError):  # Only evidence: a form that is not known here proves nothing.
                    tree.cuts[_decode_name(key)] = _cuts(sharding)


def _decode_name(key: str) -> str:
    try:
        return base64.urlsafe_b64decode(key).decode()
    except ValueError:
        raise DamageError("has a name that is not base64") from None


def _cuts(sharding: dict[str, Any]) -> Shape:
    """Into how many parts a JAX sharding cuts each axis."""
    names = [values.expect(name, str, "axis") for name in values.take(sharding, "axis_names", list)]
    sizes = values.shape(sharding.get("shape"))
    if len(sizes) != len(names):
        raise DamageError("has a mesh whose axes do not match its shape")
    mesh = dict(zip(names, sizes, strict=True))
    axes = [part if isinstance(part, list) else [part] for part in values.take(sharding, "partition_spec", list)]
    return tuple(
        prod(mesh.get(axis) or 1 for axis in part[: limits.DIMENSIONS] if isinstance(axis, str)) for part in axes
    )


def _read_strings(checkpoint: Checkpoint, home: str, names: list[str]) -> None:
    with checkpoint.reading(home + _STRINGS):
        if names and (lost := sorted(set(names) - values.read_json(checkpoint.folder, home + _STRINGS).keys())):
            raise DamageError(f"lacks {some(lost)}", "missing")


def _list_folders(checkpoint: Checkpoint, tree: _Tree, names: list[str]) -> None:
    """Find the keys of arrays that are stored as folders. A length of -1 stands for a whole file."""
    folder, home = checkpoint.folder, tree.home
    others = [name for name in folder.names(home) if folder.has(f"{home}{name}/{tree.header}")]
    for name in dict.fromkeys([*names, *others]):
        root = home + name or "."
        for file in folder.walk(root, limits.DIMENSIONS + 2):
            tree.keys[name][file[len(root) + 1 :]] = StoredValue(file, 0, -1)


def _list_store(checkpoint: Checkpoint, tree: _Tree) -> None:
    """Find the keys of the arrays in an OCDBT store, and check each process's own store too."""
    folder, home = checkpoint.folder, tree.home
    for name in folder.names(home):
        if name.startswith("ocdbt.process_"):
            with checkpoint.reading(f"{home}{name}/{MANIFEST}"):
                OcdbtStore(checkpoint, f"{home}{name}/").read_keys(history=True)
    keys = OcdbtStore(checkpoint, home).read_keys()
    arrays = {key.removesuffix(tree.header).removesuffix("/") for key in keys if key.rpartition("/")[2] == tree.header}
    for key, value in keys.items():
        name = key
        while name and name not in arrays:
            name = name.rpartition("/")[0]
        name = name if name in arrays else key.partition("/")[0]
        tree.keys[name][key[len(name) :].removeprefix("/")] = value


def _measure(folder: Folder, value: StoredValue) -> StoredValue:
    """Check that a value's file holds it, and fill in the length of one that is a whole file."""
    if value.held is not None:
        return value
    size = folder.size(value.file)
    if not size or size < value.start + value.length:
        needs = f", but {value.start + value.length:,} are needed" if value.length > 0 else ""
        raise DamageError(f"has {size:,} bytes{needs}", "truncated", value.file)
    return StoredValue(value.file, 0, size) if value.length < 0 else value


def _read_array(checkpoint: Checkpoint, tree: _Tree, name: str, full_name: str, in_store: bool) -> Tensor:
    """Describe one array, and report the chunks that are missing or that lie outside its shape."""
    folder, keys = checkpoint.folder, dict(tree.keys[name])
    if (header := keys.pop(tree.header, None)) is None:
        raise DamageError(f"lacks {name}/{tree.header}" if in_store else "is missing", "missing")
    header = _measure(folder, header)
    limits.check_size("metadata", header.length, limits.JSON_BYTES)
    array = parse_array(values.parse_json(header.read(folder, 0, header.length)), tree.version)
    _check_against_writers(array, tree.chunks.get(name), tree.cuts.get(name, ()))
    lacks_chunks = tree.stores_all and len(keys) < prod(array.grid)
    if array.chunk_count > limits.CHUNKS and not lacks_chunks:
        raise BeyondLimit(f"declares {array.chunk_count:,} chunks, above rankproof's limit of {limits.CHUNKS:,}")
    shards, present, strays = [], set(), []
    for key, value in keys.items():
        if (cell := array.cell(key)) is None:
            if name and key[:1] in "c0123456789":  # It is named like a chunk.
                strays.append(value.file)
            continue
        present.add(sum(at * prod(array.grid[axis + 1 :]) for axis, at in enumerate(cell)))
        unread = Shard(array.corner(cell), array.clip(array.corner(cell), array.chunk), value.file)
        found = [unread]
        with checkpoint.reading(value.file, tensor=full_name, box=unread.box):
            found = read_chunk(folder, array, cell, _measure(folder, value), full_name)
        shards += [shard for shard in found if shard.count]
    if strays:
        summary = f"{len(strays):,} of the chunks of {full_name} lie outside its shape {list(array.shape)}"
        stray = finding("overrun" if in_store else "leftover", summary, file=strays[0], tensor=full_name)
        (checkpoint.findings if in_store else checkpoint.warnings).append(stray)
    lost = missing_numbers(present, range(prod(array.grid)))
    for number in lost[: None if tree.stores_all else 1]:
        cell = unravel(number, array.grid)
        file = f"{tree.home}{name}/{array.key(cell)}"
        box = Shard(array.corner(cell), array.clip(array.corner(cell), array.chunk), file).box
        if tree.stores_all:
            damage = DamageError("is missing from the OCDBT store" if in_store else "is missing", "missing")
            checkpoint.findings.append(damage.found_in(file, tensor=full_name, box=box))
        else:
            damage = DamageError(
                "is absent: either it was all zeros, which this save leaves out, or it is lost", "missing"
            )
            checkpoint.warnings.append(damage.found_in(file, tensor=full_name, box=box))
    if not tree.stores_all and not array.fills_with_zero:
        checkpoint.unmergeable = f"{full_name} fills absent chunks with something other than zero"
    return Tensor(full_name, array.dtype, array.shape, tuple(shards), has_holes=bool(lost) or not tree.stores_all)


def _check_against_writers(array: ZarrArray, chunk: Shape | None, cuts: Shape) -> None:
    """Check an array's header against the chunk shape and the sharding that its writers noted."""
    if chunk is not None and len(chunk) == len(array.shape) and chunk not in (array.chunk, array.inner):
        raise DamageError(f"has chunks of {list(array.chunk)}, but they were written as {list(chunk)}")
    # JAX cuts evenly, and Orbax picks chunks that divide a shard.
    cuts = (*cuts, *[1] * len(array.shape))
    for size, part, cut in zip(array.shape, array.chunk, cuts, strict=False):
        if size and (part > size or (chunk is not None and size % (part * cut))):
            raise DamageError(
                f"has the shape {list(array.shape)}, which its shards of {list(array.chunk)} do not make up"
            )


FORMAT = Format(
    looks_for="_METADATA or _CHECKPOINT_METADATA (Orbax)",
    recognise=recognise,
    read=read,
    # Arrays and stores are subfolders, under any name.
    is_part=lambda name: "/" in name or name in (_TREE, _STEP, _SHARDING, _STRINGS, MANIFEST),
    may_hold_export=True,
    may_be_nested=True,
)
