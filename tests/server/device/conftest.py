"""The device with no socket."""

import asyncio

import pytest

from nnhal.hal import PrepareModelConfig
from nnhal.hal.wire.model_file import encode_model
from nnhal.server.device.caller import Origin
from nnhal.server.device.device import Device
from nnhal.server.settings import Settings


class BareDevice(Device):
    def origin(self, caller="", client=""):
        return Origin(self.caller(caller), self.caller(caller).client(client))

    async def load(self, network, caller="", **config):
        origin = self.origin(caller)
        image = await self.image_of(origin.caller, encode_model(network))
        return await self.prepare(origin, image, PrepareModelConfig(**config))


@pytest.fixture
async def start():
    devices = []

    def start(**settings):
        devices.append(BareDevice(Settings(**settings)))
        return devices[-1]

    yield start
    for device in devices:
        device.close()
    await asyncio.sleep(0.02)  # in which its processes are reaped
