"""When, by what command and in which job a report was made."""

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import PurePath

MASK = "***"

# A batch scheduler comes before what it may have started, since its id is the one that logs are filed under.
_JOB_VARIABLES = (
    ("Slurm", "SLURM_JOB_ID"),
    ("Slurm", "SLURM_JOBID"),
    ("PBS", "PBS_JOBID"),
    ("LSF", "LSB_JOBID"),
    ("Flux", "FLUX_JOB_ID"),
    ("Cobalt", "COBALT_JOBID"),
    ("AWS Batch", "AWS_BATCH_JOB_ID"),
    ("Ray", "RAY_JOB_ID"),
    ("torchrun", "TORCHELASTIC_RUN_ID"),
)
# What torchrun sets when it was given no --rdzv-id.
_NO_ID = ("", "none")

_SECRET_WORDS = frozenset(
    "auth authorization cookie credential credentials key pass passphrase passwd pwd sig signature".split()
)
_SECRET_ENDINGS = ("token", "secret", "password", "apikey", "accesskey", "secretkey")
_NAME = re.compile(r"(?<![\w.-])([\w.-]+)[\"']?\s*[=:]\s*")
_URL_USER = re.compile(r"(?<=://)[^/\s]+(?=@)")
# Hugging Face, OpenAI and Anthropic, GitHub, GitLab, Slack, Weights & Biases, AWS, and JSON web tokens.
_KNOWN_SECRET = re.compile(
    r"\b(?:(?:hf_|gh[pousr]_|AKIA|ASIA)[A-Za-z0-9]{16,}"
    r"|(?:sk-|github_pat_|glpat-|xox[abprs]-|wandb_v1_|eyJ)[\w.-]{16,})"
)


def current_date() -> str:
    """Return the date and time in UTC, as ISO 8601."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def current_command_line() -> str:
    """Return this process's command line as a shell would take it, without its secrets."""
    program, *arguments = [str(word) for word in sys.argv] or [""]
    path = PurePath(program)
    if path.name == "rankproof" or path.parts[-2:] == ("rankproof", "__main__.py"):
        program = "rankproof"
    return shlex.join([program, *mask_secrets(arguments)]) if program else ""


def mask_secrets(arguments: Sequence[str]) -> list[str]:
    """Mask each value that has a secret's name or form.

    Reports are mailed and attached to bug reports, and a training script's arguments may hold an access token.
    """
    masked, previous = [], ""
    for argument in arguments:
        after_secret_flag = previous.startswith("-") and "=" not in previous and _is_secret_name(previous)
        masked.append(MASK if after_secret_flag and not argument.startswith("--") else _mask_within(argument))
        previous = argument
    return masked


def _mask_within(argument: str) -> str:
    """Mask a URL's user and password, any known form of token, and all that follows `NAME=` or `NAME:`."""
    argument = _KNOWN_SECRET.sub(MASK, _URL_USER.sub(MASK, argument))
    for name in _NAME.finditer(argument):
        if _is_secret_name(name[1]):
            return argument[: name.end()] + MASK
    return argument


def _is_secret_name(name: str) -> bool:
    """Go by whole words, so that `--hf-token` and `apiKey` are secrets but `--max-tokens` and `--tokenizer` are not."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]
    return any(word in _SECRET_WORDS or word.endswith(_SECRET_ENDINGS) for word in words)


def find_job(environ: Mapping[str, str] = os.environ) -> tuple[str, str] | tuple[None, None]:
    """Return the name of the launcher or scheduler that gave this job an id, and that id."""
    for launcher, variable in _JOB_VARIABLES:
        if environ.get(variable, "") not in _NO_ID:
            return launcher, environ[variable]
    if "SGE_ROOT" in environ and environ.get("JOB_ID"):
        return "Grid Engine", environ["JOB_ID"]
    # Kubernetes sets no id of its own. A pod's name, which is its host name, starts with its job's.
    if "KUBERNETES_SERVICE_HOST" in environ and (name := environ.get("JOB_NAME") or environ.get("HOSTNAME")):
        return "Kubernetes", name
    return None, None
