"""An execution that has been submitted to a burst."""

from nnhal.client._burst.call import BurstCall
from nnhal.client._runtime.base import Coro, Runtime
from nnhal.client._runtime.flavours import F, Flavoured, api_method
from nnhal.hal.tensor import Array


class Pending(BurstCall, Flavoured[F]):
    """What `Burst.submit` returns. It is `done` by its deadline, whether or not anybody waits for it.

    `when_done` and `outcome` serve those who do not want to wait.
    """

    @property
    def _runtime(self) -> Runtime:  # type: ignore[override]
        return self._carrier.runtime

    @api_method
    def result(self) -> Coro[list[Array]]:
        """Waits for the outputs, until the execution's deadline at most."""
        return self._result()
