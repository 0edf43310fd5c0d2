"""The HAL's methods under their own names, and the vendor suite's checks of requests."""

import dataclasses

import numpy as np
import pytest

from nnhal.hal import (
    DataLocation,
    DeviceType,
    ExecutionConfig,
    ExtensionNameAndPrefix,
    Memory,
    OperandLifeTime,
    OperandType,
    PrepareModelConfig,
    Priority,
    RequestArgument,
    RequestMemoryPool,
    Timing,
    TokenValuePair,
)
from tests.networks import ENDLESS, adder, counter, floats, request_for, row, status_of, sum_and_product

INT64_MAX = 2**63 - 1


def test_queries(device):
    capabilities = device.get_capabilities()
    types = [entry.type for entry in capabilities.operand_performance]
    assert types == sorted(set(OperandType) - {OperandType.SUBGRAPH})
    infos = [entry.info for entry in capabilities.operand_performance] + [
        capabilities.if_performance,
        capabilities.while_performance,
        capabilities.relaxed_float32to_float16_performance_scalar,
        capabilities.relaxed_float32to_float16_performance_tensor,
    ]
    assert all(info.exec_time > 0 and info.power_usage > 0 for info in infos)
    assert device.getType() == DeviceType.CPU
    assert device.getVersionString().startswith("nnhal ")
    assert "nnhal.tensor" in [extension.name for extension in device.get_supported_extensions()]
    assert device.get_supported_operations(sum_and_product()) == [True, True]


def test_an_unknown_extension_is_unsupported_and_says_why(device):
    model = sum_and_product()
    model.extension_name_to_prefix.append(ExtensionNameAndPrefix(name="com.example.magic", prefix=9))
    model.main.operations[1].type = 9 << 16
    assert device.get_supported_operations(model) == [True, False]
    assert "com.example.magic" in device.get_refusals(model)[1]
    assert status_of(device.prepare_model, model) == "INVALID_ARGUMENT"


@pytest.mark.parametrize("bad", [{"preference": -1}, {"preference": 3}, {"priority": -1}, {"priority": 3}])
def test_a_bad_preference_or_priority(device, bad):
    assert status_of(device.prepare_model, adder(), **bad) == "INVALID_ARGUMENT"
    assert (
        status_of(device.prepare_model_with_config, adder(), PrepareModelConfig(**bad)) == "INVALID_ARGUMENT"
    )


def test_results_shapes_and_timing(device, execute):
    model, request = device.prepare(sum_and_product()), request_for([row(2), row(3)], [16, 16])
    result = execute(model, request)
    assert result.output_sufficient_size
    assert [floats(data) for data in result.outputs] == [[5] * 4, [6] * 4]
    assert [shape.dimensions for shape in result.output_shapes] == [[1, 4]] * 2
    assert result.timing == Timing(time_on_device_ns=-1, time_in_driver_ns=-1)
    timing = execute(model, request, measure_timing=True).timing
    assert 0 < timing.time_on_device_ns <= timing.time_in_driver_ns


def _relocate(arguments, **changes):
    arguments[0].location = dataclasses.replace(arguments[0].location, **changes)


BAD_REQUESTS = {
    "an input removed": lambda r: r.inputs.pop(),
    "an output removed": lambda r: r.outputs.pop(),
    "no such pool": lambda r: _relocate(r.inputs, pool_index=9),
    "a negative pool": lambda r: _relocate(r.inputs, pool_index=-1),
    "past the pool": lambda r: _relocate(r.inputs, offset=1),
    "padding past the pool": lambda r: _relocate(r.outputs, padding=1),
    "a negative offset": lambda r: _relocate(r.inputs, offset=-1),
    "a short input": lambda r: _relocate(r.inputs, length=12),
    "a short output of known shape": lambda r: _relocate(r.outputs, length=15),
    "an input without data": lambda r: setattr(r.pools[0], "pool", Memory(size=16)),
    "outputs that overlap": lambda r: _relocate(r.outputs, pool_index=3),
    "an output over an input": lambda r: _relocate(r.outputs, pool_index=0),
    "another rank": lambda r: setattr(r.inputs[0], "dimensions", [4]),
    "another extent": lambda r: setattr(r.outputs[0], "dimensions", [2, 2]),
    "a negative extent": lambda r: setattr(r.inputs[0], "dimensions", [-1, 4]),
    "omitted with a location": lambda r: setattr(r.inputs[0], "has_no_value", True),
    "token 0": lambda r: r.pools.__setitem__(0, RequestMemoryPool(token=0)),
    "an unknown token": lambda r: r.pools.__setitem__(0, RequestMemoryPool(token=123_456)),
    "unknown memory": lambda r: setattr(r.pools[0], "pool", Memory(handle="nothing")),
}


def test_bad_requests(device, execute):
    model = device.prepare(sum_and_product())
    for name, spoil in BAD_REQUESTS.items():
        spoil(request := request_for([row(2), row(3)], [16, 16]))
        assert (name, status_of(execute, model, request)) == (name, "INVALID_ARGUMENT")


def test_bad_configs_and_ignored_hints(device, execute):
    model, request = device.prepare(adder()), request_for([row(1)], [16])
    for timeout in (-2, 15_000_000_001):
        assert status_of(execute, model, request, loop_timeout_duration_ns=timeout) == "INVALID_ARGUMENT"
    hint, names = TokenValuePair(token=7 << 16, value=b"?"), [ExtensionNameAndPrefix(name="a.b", prefix=7)]
    run = model.execute_synchronously_with_config
    assert (
        status_of(run, request, ExecutionConfig(execution_hints=[hint], extension_name_to_prefix=names))
        == "NONE"
    )
    assert status_of(run, request, ExecutionConfig(execution_hints=[hint, hint])) == "INVALID_ARGUMENT"
    assert status_of(run, request, ExecutionConfig(extension_name_to_prefix=names * 2)) == "INVALID_ARGUMENT"


def test_a_short_output_reports_the_shape_it_needs(device, execute):
    model, request = device.prepare(sum_and_product((None, 4))), request_for([row(2), row(3)], [16, 64])
    _relocate(request.outputs, length=15, padding=1)
    if execute.fenced:
        assert status_of(execute, model, request) == "INVALID_ARGUMENT"
        return
    result = execute(model, request, measure_timing=True)
    assert not result.output_sufficient_size
    assert [(shape.dimensions, shape.is_sufficient) for shape in result.output_shapes] == [
        ([1, 4], False),
        ([1, 4], True),
    ]
    assert (result.outputs, result.timing) == ([], Timing())


def test_an_omitted_output_and_an_omitted_input(device, execute):
    model, request = device.prepare(sum_and_product()), request_for([row(2), row(3)], [16, 16])
    request.outputs[0] = RequestArgument(has_no_value=True)
    assert [floats(data) for data in execute(model, request).outputs] == [[], [6] * 4]
    request.inputs[0] = RequestArgument(has_no_value=True)
    assert status_of(execute, model, request) in ("INVALID_ARGUMENT", "GENERAL_FAILURE")


def test_an_endless_loop_prepares_and_then_times_out(device, execute):
    assert all(device.get_supported_operations(counter()))
    request = request_for([ENDLESS], [4])
    request.outputs[0].dimensions = [1]
    assert (
        status_of(execute, device.prepare(counter()), request, loop_timeout_duration_ns=10**6)
        == "MISSED_DEADLINE_TRANSIENT"
    )


@pytest.mark.parametrize("priority", Priority)
@pytest.mark.parametrize(
    ("deadline_ns", "allowed"),
    [(0, {"MISSED"}), (5_000_000, {"NONE", "MISSED"}), (INT64_MAX, {"NONE"}), (-2, {"INVALID"})],
)
def test_deadlines(device, priority, deadline_ns, allowed):
    model, request = device.prepare(adder(), priority=priority), request_for([row(1)], [16])
    statuses = [
        status_of(device.prepare_model, adder(), priority=priority, deadline_ns=deadline_ns),
        status_of(model.execute_synchronously, request, deadline_ns=deadline_ns),
        status_of(model.burst().execute_synchronously, request, deadline_ns=deadline_ns),
        status_of(model.create_reusable_execution(request).execute_synchronously, deadline_ns),
    ]
    assert {status.partition("_")[0] for status in statuses} <= allowed


def test_burst_memory_identifiers(device):
    with device.prepare(adder()).configure_execution_burst() as burst:
        request = request_for([row(1)], [16])
        for identifiers in ([-2, -1], [0], [0, 1, 2], []):
            assert status_of(burst.execute_synchronously, request, identifiers) == "INVALID_ARGUMENT"
        assert status_of(burst.release_memory_resource, -2) == "INVALID_ARGUMENT"
        reuse = request_for([row(0)], [16])
        reuse.pools[0].pool = Memory()
        for value in (1, 8):
            burst.execute_synchronously(request_for([row(value)], [16]), [5, 6])
            assert floats(burst.execute_synchronously(reuse, [5, 6]).outputs[0]) == [value + 1] * 4
        for identifier in (5, 99, -1):
            burst.release_memory_resource(identifier)
        assert status_of(burst.execute_synchronously, reuse, [5, 6]) == "INVALID_ARGUMENT"


def test_a_reusable_execution_reads_its_pools_afresh_and_runs_one_at_a_time(device):
    model, array = device.prepare(adder()), row(1)
    request = request_for([array], [16])
    request.pools[0].pool.data = array.data
    execution = model.create_reusable_execution(request)
    model.release()
    for value in (1, 2):
        array[:] = value
        assert floats(execution.execute_synchronously().outputs[0]) == [value + 1] * 4
    gate = device.create_fence()
    fence = execution.execute_fenced([gate])
    assert status_of(execution.execute_synchronously) == "GENERAL_FAILURE"
    gate.activate()
    assert floats(fence.wait()[0]) == [3] * 4


def test_server_memory_holds_inputs_outputs_and_constants(device):
    network = adder(5)
    constant = next(each for each in network.main.operands if each.dimensions == [1])
    weights = device.upload(np.float32([0, 10]))
    constant.lifetime = OperandLifeTime.CONSTANT_POOL
    constant.location = DataLocation(pool_index=len(network.pools), offset=4, length=4)
    network.pools.append(weights.memory)
    model = device.prepare(network)
    weights.write(np.float32([20]), offset=4)
    np.testing.assert_array_equal(
        [model.run(row(1)), device.prepare(network).run(row(1))], [[row(11)], [row(21)]]
    )

    source, target = device.upload(row(1)), device.create_memory(24)
    np.testing.assert_array_equal([model.run(source), model.burst().run(source)], [[row(11)]] * 2)
    request = request_for([row(2)], [16])
    request.pools[1].pool = target.memory
    _relocate(request.outputs, offset=4)
    assert model.execute_synchronously(request).outputs == [b""]
    assert floats(target.read()) == [0, 12, 12, 12, 12, 0]
    assert status_of(target.write, b"12345", 20) == status_of(target.read, 20, 5) == "INVALID_ARGUMENT"
    source.release()
    assert status_of(model.run, source) == "INVALID_ARGUMENT"
