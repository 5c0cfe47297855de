"""A back end whose named ops are the user's functions, and whose other ops are the library's."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from rankproof.backends.protocol import Backend, LibraryError, Repeatable, Request, Steps, View
from rankproof.collectives.options import Options
from rankproof.collectives.payload.markers import POISON
from rankproof.collectives.user.capabilities import UserCapabilities
from rankproof.collectives.user.loading import UserFunction
from rankproof.model.cases import DTYPES, Case
from rankproof.usercode import locate


class UserBackend(UserCapabilities, Backend):
    errors = (Exception,)
    refuses_sizes = True

    def __init__(self, backend: Backend, options: Options, functions: Mapping[str, UserFunction]) -> None:
        super().__init__(backend, options, {op: function.keywords for op, function in functions.items()})
        self._backend, self._functions = backend, functions
        self.rank, self.libraries, self.device = backend.rank, backend.libraries, backend.device
        self.connects_lazily = backend.connects_lazily

    def bind(self, requests: Sequence[Request]) -> AbstractContextManager[Callable[[], None]]:
        if requests[0].case.op not in self._functions:
            return self._backend.bind(requests)
        steps = self._steps(requests[0])

        def call() -> None:
            steps.load()
            steps.call()
            steps.store()
            self.wait_for_device()

        return nullcontext(call)

    def bind_steps(self, request: Request) -> AbstractContextManager[Steps]:
        if request.case.op not in self._functions:
            return self._backend.bind_steps(request)
        return nullcontext(self._steps(request))

    def bind_repeatable(self, request: Request) -> AbstractContextManager[Repeatable]:
        if request.case.op not in self._functions:
            return self._backend.bind_repeatable(request)
        given = request.source or self._stand_in_for_input(request)
        return nullcontext(self._backend.repeatable(self._invoker(request.case), given))

    def bind_barrier(self, group: tuple[int, ...] | None) -> AbstractContextManager[Callable[[], None]]:
        return self._backend.bind_barrier(group)

    @property
    def queues_calls(self) -> bool:
        return self._backend.queues_calls

    def fastest_form(self, case: Case) -> Case:
        return case if case.op in self._functions else self._backend.fastest_form(case)

    def _invoker(self, case: Case) -> Callable[[Any], Any]:
        """The case's function, of the input alone. Whatever it raises is its own failure."""
        function = self._functions[case.op]
        keywords = {name: getattr(case, name) for name in function.keywords}
        bound = partial(function.call, **keywords) if keywords else function.call

        def invoke(array: Any) -> Any:
            try:
                return bound(array)
            except (Exception, SystemExit) as error:
                raise LibraryError(_with_its_line(error)) from None

        return invoke

    def _steps(self, request: Request) -> Steps:
        case, backend, invoke = request.case, self._backend, self._invoker(request.case)
        given = request.source or self._stand_in_for_input(request)
        # A broadcast's root returns its own input, and putting that back lets the check of the input judge it.
        output = request.target or (request.source if case.op == "broadcast" else None)
        receive = backend.receiver(output) if output else lambda result: None
        array = held = None

        def load() -> None:
            nonlocal array
            array = backend.to_array(given)

        def call() -> None:
            nonlocal held
            result = invoke(array)
            if backend.has_immutable_arrays:
                held = backend.hold(result)
            else:
                receive(result)  # At once, since a function may return a buffer that its next call will use again.

        def store() -> None:
            if backend.has_immutable_arrays:
                receive(held)

        return Steps(call, load, store)

    def _stand_in_for_input(self, request: Request) -> View:
        """What a rank gets that sends nothing: poison, in an array like the root's."""
        case, dtype = request.case, DTYPES[request.case.dtype]
        if case.op == "broadcast" and request.target is not None:
            return request.target
        poison = np.full(case.size * self.size, POISON, np.uint8)
        return View(self._backend.to_device(poison), 0, dtype, (case.count * self.size,), (1,))

    def keeps_input(self, case: Case) -> bool:
        return case.op not in self._functions or case.op == "broadcast"

    def works_in_place(self, case: Case) -> bool:
        return case.op not in self._functions and self._backend.works_in_place(case)

    def has_one_buffer(self, case: Case) -> bool:
        return case.op not in self._functions and self._backend.has_one_buffer(case)

    def is_refusal(self, case: Case, error: Exception) -> bool:
        # The library's words for a refusal, such as "not supported", also occur in a kernel's real failures.
        if case.op in self._functions:
            return isinstance(error, NotImplementedError)
        return self._backend.is_refusal(case, error)

    def still_runs(self, case: Case) -> bool:
        return self._backend.still_runs(case)

    def wait_for_device(self) -> None:
        self._backend.wait_for_device()

    def enter_group(self, group: tuple[int, ...]) -> None:
        self._backend.enter_group(group)

    def release_groups(self) -> None:
        self._backend.release_groups()


def _with_its_line(raised: BaseException) -> Exception:
    error = raised if isinstance(raised, Exception) else RuntimeError(f"it tried to exit, with {raised!r}")
    for place in locate(raised):
        error.add_note(place)
    return error
