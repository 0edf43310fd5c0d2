"""What passes between the tester and its generators. All of them read the same monotonic clock."""

from typing import NamedTuple

import numpy as np

from nnhal.client.load.plan import Load
from nnhal.client.load.senders import ServerTimes
from nnhal.hal import ErrorStatus

# One request, as doubles, so that a generator can append it to an array and do no more.
ROW = np.dtype(
    [(name, "f8") for name in ("due", "sent", "ended", "status", "device_ns", "driver_ns", "resent")]
)

# The two fates that are no ErrorStatus: the generator ran out of patience before sending, or after.
NOT_SENT, NO_REPLY = -1, -2
STATUS_NAMES = {NOT_SENT: "NOT_SENT", NO_REPLY: "NO_REPLY"} | {int(each): each.name for each in ErrorStatus}


class Start(NamedTuple):
    load: Load
    begin: float  # of the warm-up


class Stop(NamedTuple):
    end: float


class Finished(NamedTuple):
    busy: float  # the share of the measured time for which the generator's thread ran
    lateness: float  # the mean wait to be sent for which the generator was to blame
    messages: dict[int, str]  # the latest for each status
    server_times: ServerTimes | None
    abandoned: int  # requests that the server may still be working on
    transports: frozenset[str] = frozenset()  # that its connections had after the warm-up or at the end
