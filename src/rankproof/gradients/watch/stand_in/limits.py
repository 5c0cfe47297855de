"""Tells an exception that means "this needs a real GPU" from a bug in the script."""

import re
from collections.abc import Iterator
from types import TracebackType

from rankproof.gradients.watch.stand_in.source import failed_test
from rankproof.interception.sites import OUR_FOLDER, encodable, origin, site_of

_ON_A_GPU = "run grad on a machine with GPUs, without --cpu"
_GPU_PACKAGES = frozenset(
    "apex bitsandbytes causal_conv1d cuda cupy deep_ep deep_gemm flash_attn flash_attn_interface flashinfer "
    "grouped_gemm liger_kernel mamba_ssm pycuda pynvml transformer_engine triton vllm xformers".split()
)
_NO_CUDA = re.compile(
    r"not compiled with CUDA|without ATen_cuda|not linked with support for cuda|requires CUDA|dummy base class"
    r"|No CUDA GPUs|no NVIDIA driver|CUDA driver|libcu(da|dart|blas|dnn)\b|libnccl|CUDA_HOME|NVTX functions"
    r"|Cannot access accelerator|pinned memory allocator|have NCCL built in|only supported with GPUs"
    r"|arguments from the '\w*CUDA' backend|has no attribute '(_cuda_|_nccl_|_cudart|ProcessGroupNCCL)"
    r"|0 active drivers|re-initialize CUDA|hidden by --cpu"
)
# A script for the CPU that gets one of these has a bug; one for GPUs has met the end of the stand-in.
_NO_CPU_KERNEL = re.compile(
    r"arguments from the '\w*CPU' backend|not implemented for '(Half|BFloat16|Float8\w+)'|No viable backend"
    r"|(?i:not (implemented|supported) (on|for) (the )?CPU|does not support \w+ on CPU)"
)
_NO_GLOO_KERNEL = re.compile(
    r"Cannot use ReduceOp\.\w+ with Gloo|(?i:gloo does not support)|getFuture not implemented|Invalid scalar type"
    r"|ProcessGroupGloo::(allgather|alltoall): invalid tensor size at index [1-9]"
)
_GPU = r"\b(cuda|gpus?|nccl|nvidia)\b"
_NEED = r"\b(no|not|n't|only|must|needs?|requires?|required|expected|unavailable)\b"
_ASKS_FOR_GPU = re.compile(rf"{_GPU}.*{_NEED}|{_NEED}.*{_GPU}|\bis_cuda\b|cpu tensor", re.IGNORECASE)
_TESTS_GPU = re.compile(r"torch\.(cuda|accelerator|version\.cuda)\b|\.device\b|\.is_(cuda|pinned)\b|'(cuda|nccl)")
_LONGEST_QUOTE = 160


def explain_limit(error: BaseException, engaged: bool) -> str:
    """The sentence for an exception that a GPU would have avoided, or "". `engaged` is `Usage.engaged`."""
    for cause in _causes(error):
        if limit := _limit(cause, engaged):
            need, step = limit
            return encodable(f"{site_of(cause) or site_of(error) or 'the script'} {need}; {step}")
    return ""


def _limit(error: BaseException, engaged: bool) -> tuple[str, str] | None:
    """What the script needs, and what to do about it."""
    last = _innermost(error)
    if last is None:
        return None
    text, raiser = str(error), origin(last.tb_frame)
    if raiser == "user" and (test := failed_test(last.tb_frame.f_code, last.tb_lasti)):
        if "device_count" in test:
            return f"wants another number of GPUs (`{test}`)", "each local rank counts as one, so change -n"
        if engaged and _TESTS_GPU.search(test):
            return f"checks for a real GPU (`{test}`)", _ON_A_GPU
        return None
    if isinstance(error, ImportError) and (package := (error.name or "").partition(".")[0]) in _GPU_PACKAGES:
        return f"imports {package}, which needs a GPU", f"turn it off in the script's options, or {_ON_A_GPU}"
    quote = f"{type(error).__name__}: {_first_sentence(text)}"
    if _NO_CUDA.search(text):
        return f"needs a real GPU ({quote})", _ON_A_GPU
    if engaged and _NO_CPU_KERNEL.search(text):
        return f"uses an operator that the CPU lacks ({quote})", _ON_A_GPU
    if engaged and _NO_GLOO_KERNEL.search(text):
        return f"makes a call that gloo lacks ({quote})", _ON_A_GPU
    # Such words may be the script's own, quoted by an error that is about something else.
    is_refusal = raiser != "user" and not isinstance(error, LookupError | OSError | TypeError | AttributeError)
    if is_refusal and _ASKS_FOR_GPU.search(text) and (engaged or raiser == "library"):
        return f"calls code that needs a real GPU ({quote})", f"choose the CPU in its options, or {_ON_A_GPU}"
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """An exception and those that it wraps. One that was merely being handled is no cause."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _innermost(error: BaseException) -> TracebackType | None:
    """The last entry of the traceback that is not one of our replacements."""
    found, entry = None, error.__traceback__
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith(OUR_FOLDER):
            found = entry
        entry = entry.tb_next
    return found


def _first_sentence(text: str) -> str:
    return re.split(r"\.\s|\n", text.strip(), maxsplit=1)[0].rstrip(".")[:_LONGEST_QUOTE]
