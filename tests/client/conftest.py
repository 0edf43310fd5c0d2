import pytest

import nnhal.client
import nnhal.client.aio
from nnhal.hal import ExecutionConfig

STYLES = {
    "plain": lambda model, request, config: model.execute_synchronously(
        request, config.measure_timing, -1, config.loop_timeout_duration_ns
    ),
    "config": lambda model, request, config: model.execute_synchronously_with_config(request, config),
    "burst": lambda model, request, config: (
        model.configure_execution_burst().execute_synchronously_with_config(
            request, [-1] * len(request.pools), config
        )
    ),
    "fenced": lambda model, request, config: model.execute_fenced_with_config(
        request, [], config
    ).wait_on_host(),
    "reusable": lambda model, request, config: model.create_reusable_execution(
        request, config
    ).execute_synchronously(),
    "reusable fenced": lambda model, request, config: (
        model.create_reusable_execution(request, config).execute_fenced().wait_on_host()
    ),
}


@pytest.fixture(params=STYLES)
def execute(request):
    """Runs a HAL Request, in each of the ways that the HAL has."""

    def run(model, hal_request, **config):
        return STYLES[request.param](model, hal_request, ExecutionConfig(**config))

    run.fenced = "fenced" in request.param
    return run


@pytest.fixture(params=[nnhal.client, nnhal.client.aio], ids=["blocking", "asyncio"])
def client(request):
    """Each client's module. `tests.client.either` lets one test drive both."""
    return request.param


@pytest.fixture
async def remote(client, device):
    """A connection of its own to the shared server, in each flavour."""
    async with client.connect(device.target) as connected:
        yield connected
