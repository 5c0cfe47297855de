"""What trainers' file names say: which files a resume needs, and which number is a rank or a step.

A file's format is told from its content. Names only say what a loader would look for.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
TRAINER_STATE = "trainer_state.json"

_TORCH_ENDING = r"\.(pt|pth|bin|ckpt|pkl|pth\.tar)"
_STATE = re.compile(
    r"(.*[._-])?(optim|optimi[sz]er|(lr_)?scheduler|scaler|sampler|rng|random_states|training_args|custom_checkpoint"
    rf"|dl_state|dataloader|(extra|train|trainer|training|client)_state)s?([._-].*)?({_TORCH_ENDING}|\.safetensors)",
    re.IGNORECASE,
)
_LOADER = re.compile(r"sampler|dl_state|dataloader", re.IGNORECASE)
_TORCH = re.compile(r".*\.(pt|pth|pth\.tar|ckpt)", re.IGNORECASE)
_TRAINERS_BIN = re.compile(r"(optimizer|scheduler|training_args)(_[0-9]+)?\.bin")
_MAY_HOLD_WEIGHTS = re.compile(r"model|weights|train(er|ing)?_state", re.IGNORECASE)
_LOADED_JSON = re.compile(
    r"(.*[._-])?(config|state|tokenizer|vocab|tokens|tokens_map|modules|index|params|meta|metadata|chat_template)\.json"
    r"|config_sentence_transformers\.json",
    re.IGNORECASE,
)
_LOADED_TEXT = re.compile(r"(tokenizer|spiece|sentencepiece.*)\.model|vocab\.txt|merges\.txt|chat_template\.jinja")
_VOCABULARY = re.compile(
    r"tokenizer(?!_config).*\.(json|model(\.v\d+)?)|.*vocab.*\.(json|txt)|merges\.txt|bpe\.codes|tekken\.json"
    r"|.*\.(model|spm|tiktoken|tokenizer)"
)
_OTHER_COPY = re.compile(
    r"(model|(diffusion_)?pytorch_model|consolidated)(-[0-9]+-of-[0-9]+)?(\.[\w-]+)?\.(safetensors|bin|pth)|.*\.gguf",
    re.IGNORECASE,
)
_LOG = re.compile(
    r"(.*/)?((logs?|wandb|mlruns|tensorboard|__pycache__)/.*|[^/]*\.(log|out|err)|events\.out\.tfevents\.[^/]*)",
    re.IGNORECASE,
)
_NUMBER = r"([0-9]{1,18})(?![0-9])"
_RANK = re.compile(rf"(?<!lora[._-])(?:rank|shard|consolidated|rng_state|random_states)[._=-]?{_NUMBER}", re.IGNORECASE)
_PLACE = re.compile(rf"(?<![0-9]){_NUMBER}[._-]of[._-][0-9]")
_LAST_NUMBER = re.compile(rf"(?<![0-9]){_NUMBER}[^0-9]*$")
_RANK_COUNT = re.compile(rf"(?:world_size[._=-]?|[0-9][._-]of[._-]){_NUMBER}", re.IGNORECASE)
_STEP_WORDS = ("steps?|iter(?:ation)?s?|ba|updates?", "epochs?|ep", "(?<!custom_)checkpoint|ckpt|chkpt|snapshot")
"""The finest unit first, so that `epoch=2-step=300` is step 300."""
_COUNT = rf"(?:([0-9]{{1,15}}(?:\.[0-9]{{1,3}})?)k(?![a-z])|{_NUMBER})"
"""A number of thousands, or a plain one."""
_STEPS = [
    *(re.compile(rf"(?<![a-z])(?:global)?(?:{words})[._=-]?{_COUNT}", re.IGNORECASE) for words in _STEP_WORDS),
    re.compile(rf"^{_COUNT}(?=$|\.|_adapters\.)"),  # As Orbax and mlx_lm name theirs.
]
_TEMPORARY = re.compile(r"^(tmp|temp)[._-]|[._-](tmp|temp|partial|incomplete)$|\.orbax-checkpoint-tmp.*", re.IGNORECASE)


def is_state(name: str) -> bool:
    """Whether the name is that of a trainer's state other than the weights, such as `optimizer.pt`."""
    return bool(_STATE.fullmatch(name))


def is_only_state(name: str) -> bool:
    """Whether it is state without the weights, unlike `train_state.pt` or Megatron's `model_optim_rng.pt`."""
    return is_state(name) and not _MAY_HOLD_WEIGHTS.search(name)


def is_loader_state(name: str) -> bool:
    """Whether it is a data loader's position, which ranks need not have in common."""
    return is_state(name) and bool(_LOADER.search(name))


def must_be_torch(name: str) -> bool:
    """Whether no program but torch writes a file of this name, so that any other content is damage."""
    return (is_state(name) and bool(_TORCH.fullmatch(name))) or bool(_TRAINERS_BIN.fullmatch(name))


def promises_torch(name: str) -> bool:
    """Whether a file of this name is expected to be `torch.save`'s. A `.bin` or a `.pkl` may be anything."""
    return bool(_TORCH.fullmatch(name)) or (is_state(name) and not name.lower().endswith(".safetensors"))


def is_loaded_json(name: str) -> bool:
    """Whether loaders parse JSON of this name. Other JSON is mostly results and logs."""
    return bool(_LOADED_JSON.fullmatch(name))


def is_loaded(name: str) -> bool:
    """Whether loading or resuming reads a file of this name that lies beside the weights."""
    return is_state(name) or is_loaded_json(name) or bool(_LOADED_TEXT.fullmatch(name))


def is_vocabulary(name: str) -> bool:
    """Whether the name is that of a tokenizer's own data."""
    return bool(_VOCABULARY.fullmatch(name))


def is_other_copy(name: str) -> bool:
    """Whether the name is one under which models are published again, in another format or precision."""
    return bool(_OTHER_COPY.fullmatch(name))


def is_adapter(name: str) -> bool:
    """Whether the name is that of PEFT's weights."""
    return name.startswith("adapter_model.")


def is_log(path: str) -> bool:
    """Whether a file is one that goes on growing after a save."""
    return bool(_LOG.fullmatch(path))


def is_temporary(name: str) -> bool:
    """Whether the name is one that a writer gives to a save until it is whole."""
    return bool(_TEMPORARY.search(name))


def template(name: str) -> str:
    """What the names of one series have in common: the name without its numbers, or a writer's temporary mark."""
    return re.sub(r"[0-9]+(\.[0-9]+)?(k(?![a-z]))?", "#", _TEMPORARY.sub("", name))


def step_number(name: str) -> int | None:
    """The step, epoch or checkpoint that a name counts, if it says which of its numbers that is."""
    return next(iter(step_numbers(name)), None)


def counts_steps(name: str) -> bool:
    """Whether a name has a number of steps, and not only of epochs or saves."""
    return bool(_STEPS[0].search(name))


def step_numbers(name: str) -> list[int]:
    """Each such number in a name, the finest first. `2k` is 2,000."""
    counts = filter(None, (pattern.search(name) for pattern in _STEPS))
    return [int(Decimal(found[1]) * 1000) if found[1] else int(found[2]) for found in counts]


def has_rank(name: str) -> bool:
    """Whether the name says that one of its numbers is a rank."""
    return bool(_RANK.search(name))


def without_rank(name: str) -> str:
    return re.sub(rf"[._-]?{_RANK.pattern}", "", name, flags=re.IGNORECASE)


def has_count(name: str) -> bool:
    """Whether the name says of how many files it is one, as `1-of-4` does."""
    return bool(_RANK_COUNT.search(name))


@dataclass(frozen=True)
class FileSeries:
    """Files whose names differ in one number only. A file without a number is a series by itself."""

    files: dict[int, str]
    """By number, in order."""
    before: str
    after: str
    is_by_rank: bool
    """The names say that the number is a rank. Any other may count epochs, models or experts."""
    declared_count: int | None = None
    """How many files there are, if the names say so."""

    @classmethod
    def of_one(cls, name: str) -> "FileSeries":
        return cls({0: name}, name, "", is_by_rank=False)

    @property
    def names(self) -> list[str]:
        return list(self.files.values())

    def name_of(self, number: int) -> str:
        """The name that a file with this number would have."""
        digits = min(len(name) for name in self.names) - len(self.before) - len(self.after)
        return f"{self.before}{number:0{digits}}{self.after}"


def find_series(names: Iterable[str]) -> list[FileSeries]:
    """Group names so that each is in one series."""
    groups: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    found = []
    for name in names:
        if (number := _counter(name)) is None:
            found.append(FileSeries.of_one(name))
        elif groups[name[: number.start(1)], name[number.end(1) :]].setdefault(int(number[1]), name) != name:
            found.append(FileSeries.of_one(name))  # As `rank01` is beside `rank1`.
    for (before, after), files in groups.items():
        name = files[min(files)]
        count = _RANK_COUNT.search(name)
        found.append(FileSeries(dict(sorted(files.items())), before, after, has_rank(name), count and int(count[1])))
    return found


def _counter(name: str) -> re.Match[str] | None:
    """The number that tells a file from the others of its series: its rank, the 1 of `1-of-4`, or else the last."""
    return _RANK.search(name) or _PLACE.search(name) or _LAST_NUMBER.search(name)
