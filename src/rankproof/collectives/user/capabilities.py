"""Which cases a user's function is asked to run. It declines any other by raising NotImplementedError."""

from collections.abc import Collection, Mapping

from rankproof.backends.protocol import Capabilities, why_malformed
from rankproof.collectives.options import Options
from rankproof.model.cases import Case

_FLAT_AND_DENSE = ("contiguous", "offset", "unaligned")


class UserCapabilities(Capabilities):
    """The library's capabilities, with some ops replaced. `keywords` has those that each op's function takes."""

    size = 0

    def __init__(self, library: Capabilities, options: Options, keywords: Mapping[str, Collection[str]]) -> None:
        self.size = library.size
        self._library, self._options, self._keywords = library, options, keywords

    def apis(self, op: str) -> tuple[str, ...]:
        return ("plain",) if op in self._keywords else self._library.apis(op)

    def modes(self, op: str) -> tuple[str, ...]:
        return ("blocking",) if op in self._keywords else self._library.modes(op)

    def why_unsupported(self, case: Case) -> str | None:
        if case.op not in self._keywords:
            return self._library.why_unsupported(case)
        keywords = self._keywords[case.op]
        if case.reduce not in (None, "sum") and "reduce" not in keywords:
            return "a function with no `reduce` parameter only sums"
        if case.root and "root" not in keywords:
            return "a function with no `root` parameter has only the first"
        if case.group is not None:
            return "a function runs on all ranks"
        if case.in_place or case.uneven or case.input_layout not in _FLAT_AND_DENSE:
            return "a function gets one flat array"
        if not case.count and self._options.sizes is None:
            return "a function gets an empty array only with --sizes 0"
        return why_malformed(case, self, has_output=False) or self._why_library_lacks(case)

    def _why_library_lacks(self, case: Case) -> str | None:
        """Most functions rest on the library, and would fail on data that it lacks. So that runs only if named."""
        options = self._options
        lacks_dtype = self._library.why_unsupported(Case("all_gather", case.dtype, 1))
        if lacks_dtype and options.dtypes is None:
            return f"{lacks_dtype}, unless --dtypes names it"
        reduced = Case("all_reduce", case.dtype, 1, case.reduce)
        is_named = options.dtypes if case.reduce == "sum" else options.reductions
        if case.reduce and not (lacks_dtype or is_named) and (reason := self._library.why_unsupported(reduced)):
            return reason
        # What the framework's arrays cannot do, a function of them cannot either.
        values = "subnormal" if case.values == "subnormal" else "whole"
        form = Case("all_reduce", "float32", 1, "sum", values=values, input_layout=case.input_layout, pace=case.pace)
        return self._library.why_unsupported(form)
