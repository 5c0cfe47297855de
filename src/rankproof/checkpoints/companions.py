"""The rest of a checkpoint's folder: the optimizer, the trainer's state, configs, tokenizers and subfolders.

Every file is checked, or listed as not read. Damage fails, unless the file is another copy of the weights, JSON that no
loader parses, or a Git LFS file that no loader needs and nobody has fetched.
"""

import json
import posixpath
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from rankproof.checkpoints import limits, naming, sealing
from rankproof.checkpoints.checks import weights
from rankproof.checkpoints.containers import pickles, values
from rankproof.checkpoints.containers.signatures import Container, identify
from rankproof.checkpoints.description import Checkpoint
from rankproof.checkpoints.folder import LFS_POINTER
from rankproof.checkpoints.formats import catalog, gguf, huggingface, torch_save
from rankproof.checkpoints.results import BeyondLimit, DamageError, Unsupported
from rankproof.units import KIB, MIB

READ_DEPTH = 2
"""How many levels of subfolders are read. Megatron and verl need two, and what lies deeper is hardly the model's."""
_LARGEST_OTHER_JSON = 16 * MIB
"""JSON that no loader parses is taken for a data set above this size."""
_OBJECTS = (naming.CONFIG, naming.TRAINER_STATE, "tokenizer.json")
_MOST_PER_COPY = 3
"""The warnings about one other copy of the weights."""


class FolderReader:
    """Reads the files of a folder that its format's reader has left. `depth` is how far down it may read."""

    def __init__(self, checkpoint: Checkpoint, depth: int) -> None:
        self._checkpoint, self._folder, self._depth = checkpoint, checkpoint.folder, depth
        self._homes = {home for name in checkpoint.members for home in _folders_above(name)}
        self._has_main_copy = any(naming.is_other_copy(name) for name in checkpoint.members)
        self._entries: Counter[str] = Counter()
        self.subfolders: list[str] = []
        """Those that hold a checkpoint of their own."""

    def read(self, leaving_out: Collection[str]) -> None:
        for name in self._checkpoint.other_sets:
            self._read_other_set(name)
        self._read_folder("", leaving_out)

    def _read_folder(self, under: str, leaving_out: Collection[str] = ()) -> None:
        checkpoint, torch_files = self._checkpoint, []
        for entry in self._folder.names(under):
            name = posixpath.join(under, entry)
            if name in checkpoint.members or entry.startswith(".") or entry == sealing.NAME:
                continue
            is_folder = self._folder.is_folder(name)
            if self._is_one_too_many(name, is_folder):
                checkpoint.unlisted.add(name.partition("/")[0] if under else ".")
            elif name in self._homes:
                self._read_folder(name)
            elif name in leaving_out or naming.is_log(f"{name}/" if is_folder else name):
                checkpoint.unsealed.add(name)
            elif is_folder:
                self._enter(name)
            elif self._is_left_unread(name):
                checkpoint.unread.add(name)
            elif (container := identify(self._folder, name)) == "torch":
                torch_files.append(name)
            else:
                self._read_file(name, container)
        for series in naming.find_series(torch_files):
            with self._aside(series.names) as aside:
                torch_save.read_series(aside, series, is_main=False)

    def _is_one_too_many(self, name: str, is_folder: bool) -> bool:
        """Count an entry. Each subfolder has its own count, and what a resume may need is read whatever the count."""
        top, _, rest = name.partition("/")
        self._entries[top if rest else ""] += 1
        may_be_needed = not rest and (is_folder or naming.is_loaded(name) or naming.promises_torch(name))
        return self._entries[top if rest else ""] > limits.OTHER_FILES and not may_be_needed

    def _enter(self, name: str) -> None:
        if self._is_cycle_or_alias(name):
            self._checkpoint.unsealed.add(name)
        elif name.count("/") < self._depth and catalog.holds_checkpoint(self._folder.at(name)):
            self.subfolders.append(name)
        else:
            self._read_folder(name)

    def _is_cycle_or_alias(self, name: str) -> bool:
        """Whether a subfolder is a link that may lead round in a circle, or to what is read under its own name."""
        store = self._folder.store
        if store.link_target(name) is None:
            return False
        here, there = (Path(str(end.resolve())) for end in (store, store.at(name)))
        return "/" in name or here.is_relative_to(there) or there.is_relative_to(here)

    def _is_left_unread(self, name: str) -> bool:
        base = posixpath.basename(name)
        is_other_copy = self._has_main_copy and name == base and naming.is_other_copy(base)
        if name.count("/") > self._depth or is_other_copy:
            return True
        is_absent = not self._folder.is_file(name) or LFS_POINTER.match(self._folder.peek(name, KIB))
        return bool(is_absent) and not naming.is_loaded(base)

    def _read_file(self, name: str, container: Container | None) -> None:
        """Check a file other than torch's, or list it as not read."""
        if container == "report":
            self._checkpoint.unsealed.add(name)
        elif container in ("safetensors", "gguf"):
            self._read_weights(name, is_gguf=container == "gguf")
        elif container == "pickle":
            self._read_pickle(name)
        elif container is None and naming.is_loaded(posixpath.basename(name)):
            self._read_loaded(name)
        elif container is None and name.lower().endswith(".json"):
            self._read_other_json(name)
        else:
            self._checkpoint.unread.add(name)

    def _read_other_set(self, name: str) -> None:
        """Read weights that from_pretrained passes over. Of another copy of the model, only the headers are checked."""
        checkpoint = self._checkpoint
        if not naming.is_other_copy(huggingface.set_name(name)):
            self._read_weights(name)
            return
        aside = Checkpoint(self._folder)
        if ".safetensors" in name:
            with suppress(BeyondLimit):
                huggingface.read_file(aside, name)
        checkpoint.warnings += aside.findings[:_MOST_PER_COPY]
        checkpoint.unread |= {name, *aside.members}

    def _read_weights(self, name: str, *, is_gguf: bool = False) -> None:
        if name in self._checkpoint.companions:  # As a further split of one that has been read.
            return
        with self._aside([name]) as aside:
            (gguf.read_file if is_gguf else huggingface.read_file)(aside, name)
            if not aside.findings and not naming.is_state(posixpath.basename(name)):
                aside.findings += weights.check_values({tensor.name: tensor.shape for tensor in aside.tensors}, name)
            aside.beside = [replace(tensor, name=f"{name}/{tensor.name}") for tensor in aside.tensors]

    @contextmanager
    def _aside(self, names: list[str]) -> Iterator[Checkpoint]:
        """Give a checkpoint to read files into. One that cannot be read ends the audit only if a resume needs it."""
        checkpoint, aside = self._checkpoint, Checkpoint(self._folder)
        try:
            yield aside
        except (BeyondLimit, Unsupported) as reason:
            if naming.is_state(posixpath.basename(names[0])):
                raise
            checkpoint.unread.update(names)
            checkpoint.notes.append(str(reason))
        else:
            checkpoint.companions |= aside.members
            checkpoint.absorb(aside)

    def _read_pickle(self, name: str) -> None:
        """Check that a pickle has its end. joblib and others put data of their own inside, so the rest only warns."""
        checkpoint = self._checkpoint
        with checkpoint.reading(name), self._folder.open(name) as (read, size):
            if not pickles.has_end(read, size):
                checkpoint.companions.add(name)
                raise DamageError("holds a pickle that is cut short", "truncated")
            try:
                limits.check_size("pickle", size, limits.PICKLE_BYTES)
                pickles.read_pickle(read, size)
            except BeyondLimit:
                checkpoint.unread.add(name)
            except DamageError as damage:
                checkpoint.unread.add(name)
                if naming.is_state(posixpath.basename(name)) and b"joblib" not in self._folder.peek(name, MIB):
                    checkpoint.warnings.append(damage.found_in(name))
            else:
                checkpoint.companions.add(name)

    def _read_loaded(self, name: str) -> None:
        """Check a file that loaders read: JSON must parse, and a vocabulary or a template must have a content."""
        checkpoint, is_json = self._checkpoint, name.lower().endswith(".json")
        try:
            if is_json:
                self._parse_loaded(name)
            elif not self._folder.size(name) and not name.endswith("merges.txt"):
                raise DamageError("is empty", "truncated")
        except DamageError as damage:
            checkpoint.findings.append(damage.found_in(name))
            checkpoint.companions.add(name)
        except BeyondLimit:
            checkpoint.unread.add(name)
        else:
            (checkpoint.companions if is_json else checkpoint.unread).add(name)

    def _parse_loaded(self, name: str) -> None:
        content = values.read_any_json(self._folder, name)
        if name.endswith(_OBJECTS) and not isinstance(content, dict):
            raise DamageError("holds no JSON object")
        if json.detect_encoding(self._folder.peek(name, KIB)) != "utf-8":
            self._checkpoint.notes.append(f"{name} has a byte order mark or is not UTF-8, which transformers refuses")

    def _read_other_json(self, name: str) -> None:
        """Warn if not even the first value parses. Logs are often written a value to a line, under this ending too."""
        checkpoint = self._checkpoint
        content = self._folder.peek(name, _LARGEST_OTHER_JSON + 1)
        if not 0 < len(content) <= _LARGEST_OTHER_JSON:
            checkpoint.unread.add(name)
            return
        checkpoint.companions.add(name)
        try:
            json.JSONDecoder().raw_decode(content.decode(json.detect_encoding(content)).lstrip())
        except (ValueError, RecursionError) as error:
            checkpoint.warnings.append(DamageError(f"has unreadable JSON ({error})").found_in(name))


def _folders_above(name: str) -> list[str]:
    return [name[:at] for at, letter in enumerate(name) if letter == "/"]
