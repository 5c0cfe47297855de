"""Whether the tensors are a model that can be used: there, not empty, and what the folder's own files declare."""

import re
from collections.abc import Iterator
from contextlib import suppress

from rankproof.checkpoints import naming
from rankproof.checkpoints.checks import weights
from rankproof.checkpoints.checks.config.judge import check_config, is_model_config
from rankproof.checkpoints.containers import values
from rankproof.checkpoints.description import Checkpoint
from rankproof.checkpoints.folder import check_name
from rankproof.checkpoints.formats import huggingface
from rankproof.checkpoints.naming import ADAPTER_CONFIG, CONFIG, TRAINER_STATE
from rankproof.checkpoints.results import BeyondLimit, DamageError, finding
from rankproof.model.audit import ShardFinding

_PIPELINE, _MODULES = "model_index.json", "modules.json"
_GENERATION, _TOKENIZER = "generation_config.json", "tokenizer_config.json"
_NEED_NO_VOCABULARY = {f"{name}Tokenizer" for name in ("ByT5", "Canine", "Perceiver", "Dia", "MyT5", "Rag")}
"""transformers' tokenizers that have no vocabulary of their own."""
_MERGES = ("merges.txt", "bpe.codes")
"""They are of no use without the vocabulary beside them."""
_SENTENCE_WEIGHTS = ("Transformer", "Dense", "LayerNorm", "LSTM", "CNN", "WeightedLayerPooling", "StaticEmbedding")
"""The modules of sentence-transformers that have weights."""
_FOREIGN_WEIGHTS = re.compile(r".*\.(onnx|msgpack|h5|xml|npz|tflite|mlmodel|engine)", re.IGNORECASE)


def check_model(checkpoint: Checkpoint) -> None:
    """Check the names and shapes. Damage that is known already would only be reported again, so it ends this."""
    if checkpoint.format is None or checkpoint.findings or checkpoint.beyond_limit:
        return
    tensors = checkpoint.tensors if checkpoint.model is None else checkpoint.model
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    if checkpoint.format.holds_only_weights and (shapes or not checkpoint.unsupported):
        file = tensors[0].shards[0].file if tensors else min(checkpoint.members)
        checkpoint.findings += weights.check_values(shapes, file)
    # A rank's own part of a weight may be empty.
    if checkpoint.findings or (checkpoint.rank_sets and checkpoint.model is None):
        return
    config = {} if checkpoint.model is None else values.peek_object(checkpoint.folder, CONFIG)
    if config and checkpoint.unsupported:
        checkpoint.notes.append(f"not every tensor could be described, so none was held against {CONFIG}")
        config = {}
    result = check_config(config, shapes)
    checkpoint.findings += result.findings
    checkpoint.warnings += result.warnings
    checkpoint.notes += result.notes
    if any(found.kind == "prefix" for found in result.warnings):
        return
    if is_model_config(config) and (prefix := weights.nested_prefix(shapes, str(config.get("model_type", "")))):
        checkpoint.warnings.append(finding("prefix", weights.word_nesting(prefix, shapes)))


def check_folder(checkpoint: Checkpoint, *, has_steps: bool, is_subfolder: bool) -> None:
    """Check that the folder has the weights and subfolders that its configs declare. A run's need have none."""
    if checkpoint.beyond_limit:
        return
    for source, name, needs_weights in _declared_parts(checkpoint):
        if name != "." and not checkpoint.folder.names(name):
            summary = f"the folder {name} is missing or empty, but {source} declares it"
            checkpoint.findings.append(finding("missing", summary, file=name))
        elif needs_weights and not has_weights(checkpoint, name):
            summary = f"the folder {name} has no weights, but {source} declares a model there"
            checkpoint.findings.append(finding("missing", summary, file=name))
        elif source == _PIPELINE and name in checkpoint.parts and _lacks_config(checkpoint, name):
            summary = f"the folder {name} has no {CONFIG}, but {source} declares a model there"
            checkpoint.findings.append(finding("missing", summary, file=f"{name}/{CONFIG}"))
    if checkpoint.format is not None and not has_steps and not has_weights(checkpoint):
        _report_no_weights(checkpoint, is_subfolder)
    checkpoint.warnings += _find_lost_companions(checkpoint)
    _check_trainer_state(checkpoint)


def _lacks_config(checkpoint: Checkpoint, part: str) -> bool:
    return has_weights(checkpoint, part) and not checkpoint.folder.has(f"{part}/{CONFIG}")


def _find_lost_companions(checkpoint: Checkpoint) -> Iterator[ShardFinding]:
    """Find the files that are always saved together with others that are there."""
    folder = checkpoint.folder
    if any(map(naming.is_adapter, checkpoint.members)):
        if not folder.has(ADAPTER_CONFIG):
            summary = f"{ADAPTER_CONFIG} is missing, and PEFT loads no adapter without it"
            yield finding("missing", summary, file=ADAPTER_CONFIG)
    elif checkpoint.model is not None and folder.has(_GENERATION) and not folder.has(CONFIG):
        yield finding("missing", f"{CONFIG} is missing, which is saved together with {_GENERATION}", file=CONFIG)
    tokenizer = values.peek_object(folder, _TOKENIZER)
    kind = tokenizer.get("tokenizer_class")
    needs_vocabulary = isinstance(kind, str) and kind not in _NEED_NO_VOCABULARY and not tokenizer.get("auto_map")
    if needs_vocabulary and not any(naming.is_vocabulary(name) for name in folder.names() if name not in _MERGES):
        summary = f"{_TOKENIZER} declares a {kind:.50}, but there is no tokenizer.json or other vocabulary"
        yield finding("missing", summary, file="tokenizer.json")


def _report_no_weights(checkpoint: Checkpoint, is_subfolder: bool) -> None:
    """Fail a folder of a trainer's state if a config there declares a model. A subfolder may well hold only state."""
    folder = checkpoint.folder
    configs = [ADAPTER_CONFIG] if folder.has(ADAPTER_CONFIG) else []
    if is_model_config(values.peek_object(folder, CONFIG)):
        configs.append(CONFIG)
    if configs:
        summary = f"{configs[0]} declares a model, but beside it lies only a trainer's other state"
        checkpoint.findings.append(finding("missing", summary, file=configs[0]))
    elif not is_subfolder:
        checkpoint.warnings.append(finding("missing", "the folder holds a trainer's state, but no model's weights"))


def declared_folders(checkpoint: Checkpoint) -> set[str]:
    return {name for _, name, _ in _declared_parts(checkpoint)}


def further_weights(checkpoint: Checkpoint) -> list[str]:
    """The files and subfolders that hold weights of the model beyond its main set, such as accelerate's `model_1`."""
    sets = [name for name in checkpoint.other_sets if not naming.is_other_copy(huggingface.set_name(name))]
    folders = [name for _, name, needs_weights in _declared_parts(checkpoint) if needs_weights and name != "."]
    return [*(name for name in sets if not naming.is_only_state(name)), *folders]


def _declared_parts(checkpoint: Checkpoint) -> Iterator[tuple[str, str, bool]]:
    """For each part of a pipeline or a sentence transformer: who declares it, where, and whether it has weights."""
    folder = checkpoint.folder
    with suppress(DamageError, BeyondLimit):
        for name, entry in values.peek_object(folder, _PIPELINE).items():
            # A part that is left out is [null, null], and other lists are settings.
            if isinstance(entry, list) and [*map(type, entry)] == [str, str] and re.fullmatch("[A-Z].*", entry[1]):
                yield _PIPELINE, check_name(name), folder.has(f"{check_name(name)}/{CONFIG}")
        modules = values.read_any_json(folder, _MODULES) if folder.has(_MODULES) else []
        for module in values.sequence(modules, "list of modules"):
            kind = values.take(module, "type", str).rpartition(".")[2]
            if kind in (*_SENTENCE_WEIGHTS, "Pooling"):
                yield _MODULES, check_name(values.take(module, "path", str) or "."), kind != "Pooling"


def has_weights(checkpoint: Checkpoint, under: str = ".") -> bool:
    """Whether any file in or below a subfolder may be a model's weights, whether or not it could be read."""
    prefix = "" if under == "." else f"{under}/"
    read = {above + name for above, part in checkpoint.tree() for name in part.members}
    for name in checkpoint.files():
        base = name.rpartition("/")[2]
        is_weights = (name in read and not naming.is_only_state(base)) or _FOREIGN_WEIGHTS.fullmatch(base)
        if name.startswith(prefix) and (is_weights or naming.is_other_copy(base)):
            return True
    return False


def _check_trainer_state(checkpoint: Checkpoint) -> None:
    """Warn of a Trainer's step without its state, which is written last, or with that of another step."""
    folder = checkpoint.folder
    step = re.fullmatch("(?:tmp-)?checkpoint-([0-9]+)", folder.store.resolve().name)
    if not step or not folder.has("training_args.bin"):
        return
    stored = values.peek_object(folder, TRAINER_STATE).get("global_step")
    if not folder.has(TRAINER_STATE):
        summary = f"{TRAINER_STATE} is missing, which a Trainer writes last: the save may not have finished"
        checkpoint.warnings.append(finding("unfinished", summary, file=TRAINER_STATE))
    elif type(stored) is int and stored != int(step[1]):
        summary = f"{TRAINER_STATE} is from step {stored}, but the folder is named for step {step[1]}"
        advice = f"check whether the folder is a copy of another; a Trainer goes on from step {stored}"
        checkpoint.warnings.append(finding("stale", summary, file=TRAINER_STATE, advice=advice))
