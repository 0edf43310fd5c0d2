"""Carries an execution stream on a gRPC call."""

import asyncio
from typing import Any

from nnhal.server.device.stream import Codec
from nnhal.server.rpc.routing import Stream


async def pump(call: Stream, codec: Codec, first: Any = None) -> None:
    """Returns once the client has half-closed and all is answered. `first` has been read already."""
    stream, has_output, wrote = codec.stream, asyncio.Event(), asyncio.Event()
    stream.on_output = has_output.set

    async def write() -> None:
        while await has_output.wait():
            while stream.ready:
                if not await call.write(b"".join(stream.next_message(codec))):
                    return
                wrote.set()
            has_output.clear()
            wrote.set()

    async def progress() -> None:
        wrote.clear()
        await wrote.wait()

    writer = asyncio.create_task(write())
    writer.add_done_callback(lambda _: wrote.set())
    try:
        if first is not None:
            codec.decode(first)
        while not writer.done() and (message := await call.read()) is not None:
            codec.decode(message)
            del message
            while stream.is_full and not writer.done():
                await progress()
        while (stream.unanswered or has_output.is_set()) and not writer.done():
            await progress()
        if writer.done():
            writer.result()
    finally:
        writer.cancel()
        stream.close()
