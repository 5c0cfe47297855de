"""The files that a loader needs beside the weights: the config, the tokenizer, the processor and any custom code."""

import json
import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from rankproof.checkpoints import limits
from rankproof.checkpoints.checks.config.declared import Section
from rankproof.checkpoints.dtypes import DType
from rankproof.checkpoints.folder import Folder, open_folder
from rankproof.checkpoints.naming import ADAPTER_CONFIG, CONFIG, is_vocabulary
from rankproof.checkpoints.results import BeyondLimit, DamageError
from rankproof.checkpoints.storage.location import Location
from rankproof.errors import UsageError
from rankproof.progress import Progress

_OTHER_ASSETS = re.compile(
    r"(generation|quantize|.*processor|.*tokenizer)_config\.json|special_tokens_map\.json|added_tokens\.json"
    r"|normalizer\.json|chat_template\.(jinja|json)|additional_chat_templates/[^/]*\.jinja"
)
_DTYPE_KEYS = {"dtype", "torch_dtype"}
_CONVERTER = "zero_to_fp32.py"
"""DeepSpeed leaves it in every checkpoint, and it is none of the model's code."""
_SUBFOLDER = "huggingface"
"""Where verl keeps these files in a checkpoint."""


@dataclass(frozen=True)
class Assets:
    """The config of an export, and the folder from which it and the other files come."""

    folder: Folder
    config_file: str
    config: dict[str, Any]

    @property
    def is_adapter(self) -> bool:
        return self.config_file == ADAPTER_CONFIG

    @property
    def is_diffusers(self) -> bool:
        return Section("", self.config).is_diffusers

    @property
    def stem(self) -> str:
        """What the config's loader calls the weights."""
        if self.is_adapter:
            return "adapter_model"
        return "diffusion_pytorch_model" if self.is_diffusers else "model"

    @property
    def is_quantized(self) -> bool:
        return Section("", self.config).is_quantized

    def contents(self, dtype: DType | None) -> dict[str, bytes]:
        """Each file that the export gets, with the config saying the dtype that the weights are cast to."""
        names = [name for name in self._names() if is_vocabulary(name) or _OTHER_ASSETS.fullmatch(name)]
        files = {name: _read(self.folder, name) for name in names if name != self.config_file}
        configs = [self.config, *(json.loads(files[name]) for name in files if name.endswith("config.json"))]
        if any(isinstance(config, dict) and "auto_map" in config for config in configs):
            code = [name for name in self._names() if name.endswith(".py") and name != _CONVERTER]
            files |= {name: _read(self.folder, name) for name in code}
        return {ADAPTER_CONFIG if self.is_adapter else CONFIG: self._config_content(dtype)} | files

    def _config_content(self, dtype: DType | None) -> bytes:
        config = deepcopy(self.config)
        config.pop("transformers_weights", None)  # It would send the loader to a file of the original folder.
        if dtype is not None and not self.is_adapter and not self.is_diffusers:
            _set_dtype(config, dtype)
        if config == self.config:
            return _read(self.folder, self.config_file)
        return json.dumps(config, indent=2).encode() + b"\n"

    def _names(self) -> Iterator[str]:
        names = [*self.folder.names(), *self.folder.walk("additional_chat_templates", 1)]
        return (name for name in names if not self.folder.is_folder(name))


def given_assets(location: Location, progress: Progress) -> Assets:
    """Load the assets that `--config` names, as a folder or as a config in one."""
    folder, file = open_folder(location, progress)
    if file and not file.lower().endswith(".json"):
        raise UsageError(f"--config takes a folder with a {CONFIG}, or that file, and {location} is neither")
    assets = _load(folder, file) if file else find_assets(folder)
    if assets is None:
        raise UsageError(f"--config {location} holds no {CONFIG}")
    return assets


def find_assets(folder: Folder) -> Assets | None:
    """Load the assets in a checkpoint's folder. An adapter's config goes first, as it does for from_pretrained."""
    for home in (folder, *([folder.at(_SUBFOLDER)] if folder.is_folder(_SUBFOLDER) else [])):
        has_model = any(re.match(r"(pytorch_)?model[.-]", name) for name in home.names())
        for name in (CONFIG, ADAPTER_CONFIG) if has_model else (ADAPTER_CONFIG, CONFIG):
            if home.has(name):
                return _load(home, name)
    return None


def _load(folder: Folder, name: str) -> Assets:
    config = json.loads(_read(folder, name))
    if not isinstance(config, dict):
        raise UsageError(f"{folder.location / name} is no config: it holds no JSON object")
    return Assets(folder, name, config)


def _read(folder: Folder, name: str) -> bytes:
    """A file's content. JSON must parse, and becomes UTF-8 without a byte order mark, as loaders need it."""
    refusal = f"cannot copy {folder.location / name}: it"
    try:
        with folder.open(name) as (read, size):
            limits.check_size("content", size, limits.JSON_BYTES, name)
            content = read(0, size)
    except (DamageError, BeyondLimit) as error:
        raise UsageError(f"{refusal} {error.what}") from None
    if not name.lower().endswith(".json"):
        return content
    try:
        json.loads(content)
        return content.decode(json.detect_encoding(content)).encode()
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{refusal} is not valid JSON ({error})") from None


def _set_dtype(config: dict[str, Any], dtype: DType) -> None:
    """Replace a config's dtype, and those of its parts, since from_pretrained casts back to them."""
    if not config.keys() & _DTYPE_KEYS:
        config["dtype"] = dtype.name
    for section in Section("", config).sections():
        section.fields.update(dict.fromkeys(section.fields.keys() & _DTYPE_KEYS, dtype.name))
