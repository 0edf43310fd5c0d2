"""What a direct channel carries besides a burst's executions: single calls, and a session's commands."""

import asyncio
import dataclasses
from typing import Any

from nnhal.hal import HalError
from nnhal.hal.errors import require
from nnhal.hal.model import Bytes
from nnhal.hal.wire.framing import bytes_fields
from nnhal.protos.v1 import burst_pb2 as pb
from nnhal.server.device.caller import Origin
from nnhal.server.device.device import Device
from nnhal.server.device.scheduling.job import cancelled
from nnhal.server.device.stream import Notice
from nnhal.server.rpc.burst import MOST_CALLS_IN_FRAME, BurstCodec, refusal
from nnhal.server.rpc.channels.region import Region
from nnhal.server.rpc.commands import Event, as_message, obey
from nnhal.server.rpc.decoding import SMALL_BYTES
from nnhal.server.rpc.routing import Router


class ChannelCodec(BurstCodec):
    def __init__(self, device: Device, router: Router, origin: Origin, region: Region | None) -> None:
        super().__init__(device, origin)
        self._router = router
        self._region = region
        self._calls: dict[asyncio.Task[Any], int] = {}

    def close(self) -> None:
        self.stream.close()
        for task in self._calls:
            task.cancel()

    def decode(self, message: tuple[pb.BurstFrame, list[Bytes]]) -> None:
        frame, data = message
        if frame.method:
            self._start_call(frame, data)
        elif frame.commands:
            require(len(frame.commands) <= MOST_CALLS_IN_FRAME, "the frame holds too many commands")
            for command in frame.commands:
                obey(self._device, command, self._origin, self._emit)
        else:
            super().decode(message)
            if self._calls and (unwanted := set(frame.cancel)):
                for task in [task for task, tag in self._calls.items() if tag in unwanted]:
                    task.cancel()

    def _views(self, places: list[int]) -> list[memoryview]:
        return self._region.views(places) if self._region else super()._views(places)

    def _start_call(self, frame: pb.BurstFrame, data: list[Bytes]) -> None:
        require(len(frame.ids) == len(data) == 1, "a frame with a method has one id and one input")
        deadline = self._origin.deadline_after(frame.deadlines_ns[0] if frame.deadlines_ns else -1)
        origin, notice = dataclasses.replace(self._origin, deadline=deadline), Notice(None, len(data[0]))
        self.stream.expect(notice)
        task = asyncio.create_task(self._call(frame.method, data[0], origin, notice))
        self._calls[task] = frame.ids[0]
        task.add_done_callback(lambda task: self._end_call(task, notice))

    async def _call(self, method: str, request: Bytes, origin: Origin, notice: Notice) -> bytes | HalError:
        """The reply goes on the ledger before the next call runs, or many could exhaust memory."""
        if isinstance(reply := await self._router.call(method, request, origin), HalError):
            return reply
        account, size = origin.client.account, len(reply)
        try:
            notice.lease = account.reserve(size, "the reply") if size > SMALL_BYTES else account.charge(size)
        except HalError as error:
            return error.copy()
        return reply

    def _end_call(self, task: "asyncio.Task[Any]", notice: Notice) -> None:
        tag = self._calls.pop(task)
        outcome = cancelled() if task.cancelled() else task.result()
        if isinstance(outcome, HalError):
            notice.content = refusal(tag, outcome)
        else:
            head = pb.BurstReplyFrame(ids=[tag]).SerializeToString()
            notice.content = [head, *bytes_fields(pb.BurstReplyFrame.OUTPUTS_FIELD_NUMBER, [outcome])]
        self.stream.deliver(notice)

    def _emit(self, event: Event) -> None:
        frame = pb.BurstReplyFrame(events=[as_message(event)]).SerializeToString()
        self.stream.notify(Notice([frame], len(frame), self._origin.client.account.charge(len(frame))))
