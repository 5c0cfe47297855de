"""Asks the MPI library which algorithms it has, through MPI's tool interface, which mpi4py does not wrap.

Run as a program, so that the process that launches the ranks never loads MPI itself.
"""

import ctypes
import json
import re
from collections.abc import Iterator
from ctypes import byref, c_int, c_void_p, create_string_buffer
from typing import Any

_LONGEST_TEXT = 8192
_LEAVES_THE_CHOICE = ("auto", "sched_auto", "ignore")


def main() -> None:
    """Prints the vendor, and for each variable the value and the name of each algorithm."""
    import mpi4py

    mpi4py.rc.initialize = False
    from mpi4py import MPI

    vendor = MPI.get_vendor()[0]
    library = ctypes.CDLL(MPI.__file__)
    library.MPI_T_init_thread(MPI.THREAD_SINGLE, byref(c_int()))
    variables = {}
    for name, description, choices in _control_variables(library):
        if name.startswith("MPIR_CVAR_") and name.endswith("_INTRA_ALGORITHM"):
            # MPICH lists them only in the description, one a line.
            variables[name] = {word: word for word in re.findall(r"^(\w+)\s+- ", description, re.MULTILINE)}
        elif name.startswith("coll_") and name.endswith("_algorithm") and choices:
            variables[f"OMPI_MCA_{name}"] = dict(_enumeration(library, choices))
    library.MPI_T_finalize()
    forcing = {
        name: {value: label for value, label in values.items() if label not in _LEAVES_THE_CHOICE}
        for name, values in variables.items()
    }
    print(json.dumps([vendor, forcing]))


def _control_variables(library: Any) -> Iterator[tuple[str, str, c_void_p]]:
    count = c_int()
    library.MPI_T_cvar_get_num(byref(count))
    for index in range(count.value):
        name, description, choices = _Text(), _Text(), c_void_p()
        verbosity, datatype, binding, scope = (byref(c_void_p()) for _ in range(4))
        arguments = (*name.arguments, verbosity, datatype, byref(choices), *description.arguments, binding, scope)
        if library.MPI_T_cvar_get_info(index, *arguments) == 0:
            yield str(name), str(description), choices


def _enumeration(library: Any, choices: c_void_p) -> Iterator[tuple[str, str]]:
    count, value, title = c_int(), c_int(), _Text()
    library.MPI_T_enum_get_info(choices, byref(count), *title.arguments)
    for index in range(count.value):
        label = _Text()
        if library.MPI_T_enum_get_item(choices, index, byref(value), *label.arguments) == 0:
            yield str(value.value), str(label)


class _Text:
    """A string that MPI fills in."""

    def __init__(self) -> None:
        self._buffer = create_string_buffer(_LONGEST_TEXT)
        self.arguments = (self._buffer, byref(c_int(_LONGEST_TEXT)))

    def __str__(self) -> str:
        return self._buffer.value.decode(errors="replace")


if __name__ == "__main__":
    main()
