"""A compiled program with its engine instances, shared by every handle to the same model."""

import contextlib
import threading
import time

from nnhal.hal import HalError
from nnhal.hal.errors import invalid
from nnhal.hal.tensor import known
from nnhal.server.device.form import Form, Shapes
from nnhal.server.device.ledger import Account
from nnhal.server.device.statistics import ModelStatistics
from nnhal.server.kernels.contract import Instance, Program

_LARGEST_TWIN = 256 * 2**20
_MOST_FORMS = 256


class LoadedModel:
    def __init__(
        self, program: Program, digest: bytes, account: Account, statistics: ModelStatistics
    ) -> None:
        """Slow, so not for the event loop."""
        self.program = program
        self.digest = digest
        self.statistics = statistics
        self._account = account
        self._lease = account.reserve(program.nbytes)
        before = account.used
        self.idle: list[Instance] = [program.instantiate(1, account.reserve)]
        self.nbytes = program.nbytes + max(0, account.used - before)
        # An instance with several threads, for when the device has nothing else to do.
        self.wide: list[Instance] = []
        self._widening = False
        self._forms: dict[Shapes, Form] = {}
        self._own_shapes = tuple(known(info.shape) for info in program.inputs)

    def form(self, shapes: Shapes) -> Form:
        if (form := self._forms.get(shapes)) is None:
            if len(self._forms) >= _MOST_FORMS:
                del self._forms[next(iter(self._forms))]
            form = self._forms[shapes] = Form(self.program, shapes)
        return form

    def own_form(self) -> Form:
        """The form of a model whose input shapes are all fixed."""
        if None in self._own_shapes:
            info = self.program.inputs[self._own_shapes.index(None)]
            raise invalid(f"input {info.name!r} is {info}, so the inputs' shapes must be given")
        return self.form(self._own_shapes)

    def take(self) -> Instance:
        """An instance for a worker thread, which appends it to `idle` when its native call has ended."""
        with contextlib.suppress(IndexError):
            return self.idle.pop()
        with contextlib.suppress(HalError, MemoryError):
            return self.program.instantiate(1, self._account.reserve)
        while True:  # there is no memory for another, so wait for one that is in use
            time.sleep(0.001)
            with contextlib.suppress(IndexError):
                return self.idle.pop()

    def widen(self, threads: int) -> None:
        """Starts making the wide instance. No execution waits for it."""
        if self.nbytes < _LARGEST_TWIN and not self._widening:
            self._widening = True
            threading.Thread(target=self._make_wide, args=(threads,), daemon=True).start()

    def _make_wide(self, threads: int) -> None:
        with contextlib.suppress(HalError, MemoryError):  # the narrow instances serve
            self.wide.append(self.program.instantiate(threads, self._account.reserve))
