"""The image under one CPU and 1 GB, and the files that describe how to run it. `make container` runs it."""

import contextlib
import json
import os
import re
import subprocess
import time
from typing import NamedTuple
from unittest import mock

import grpc
import kubernetes_validate
import numpy as np
import pytest
import yaml

from nnhal.cli.serve import serve
from nnhal.client import connect
from nnhal.hal import ModelBuilder
from nnhal.server.access import refuse_exposure
from nnhal.server.settings import Settings
from tests.data import ROOT, data_file
from tests.networks import adder
from tests.server.excesses import EXCESSES, ONE_GIGABYTE
from tests.server.fuzzing import BATCHES, Fuzzer
from tests.server.specimens import Wire
from tests.server.watching import free_port
from tests.servers import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

IMAGE = "localhost/nnhal"
PODMAN = ["podman", "--runtime", "runc"]
CONFINED = [
    *("--network=host", "--read-only", "--read-only-tmpfs=false", "--cap-drop=all"),
    *("--security-opt=no-new-privileges", "--shm-size=64m"),
    *("--cpus=1", "--memory=1g", "--memory-swap=1g", "--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024"),
]


def run(*command, check=True, **options):
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, **options)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


@contextlib.contextmanager
def started(*options):
    target = f"127.0.0.1:{free_port()}"
    addresses = [f"--env=NNHAL_LISTEN={target}", f"--env=NNHAL_HEALTH_LISTEN={free_port()}"]
    addresses.append(f"--env=NNHAL_DIRECT_LISTEN={free_port()}")
    name = run(*PODMAN, "run", "--detach", *CONFINED, *addresses, *options, IMAGE).stdout.strip()
    try:
        eventually(lambda: not run(*PODMAN, "healthcheck", "run", name, check=False).returncode, 60)
        yield Container(name, target)
    finally:
        run(*PODMAN, "rm", "--force", "--volumes", "--time=0", name)


def image_config():
    return json.loads(run(*PODMAN, "image", "inspect", IMAGE).stdout)[0]["Config"]


def image_direct_port():
    return int(dict(each.split("=", 1) for each in image_config()["Env"])["NNHAL_DIRECT_LISTEN"])


class Container(NamedTuple):
    id: str
    target: str

    def records(self, level):
        lines = run(*PODMAN, "logs", self.id).stderr.splitlines()
        return [each for line in lines if line[:1] == "{" and (each := json.loads(line))["level"] == level]


@pytest.fixture(scope="module")
def container():
    with started() as container:
        yield container
        assert container.records("error") == []


@pytest.mark.parametrize("transport", ["tcp", "shm", "grpc"])
def test_a_real_model_runs_within_the_limits(container, device, transport):
    path = data_file("models/coral_mobilenet_v2_224_uint8.tflite")
    frame = np.random.default_rng(0).integers(0, 256, (1, 224, 224, 3), np.uint8)
    with connect(container.target, transport=transport) as contained:
        np.testing.assert_array_equal(contained.prepare(path).run(frame), device.prepare(path).run(frame))
        assert contained.transport == transport
    ready = container.records("info")[0]
    assert {key: ready[key] for key in ONE_GIGABYTE} == {**ONE_GIGABYTE, "threads": 1}
    assert run(*PODMAN, "exec", container.id, "id", "-u").stdout == "65532\n"


def test_shared_memory_is_not_bounded_by_dev_shm(container):
    with connect(container.target, transport="shm") as contained:
        b, inputs = ModelBuilder(), [contained.empty((1, 2**22)) for _ in range(5)]  # 80 MB in all
        model = contained.prepare(b.build(b.reduce_max(b.input("x", (1, 2**22)), [1])))
        for number, x in enumerate(inputs):
            assert not x.flags.owndata
            x[...] = number
        assert [model.run(x)[0].item() for x in inputs] == [0, 1, 2, 3, 4]


def test_the_image_publishes_the_direct_port_that_it_listens_on():
    assert f"{image_direct_port()}/tcp" in image_config()["ExposedPorts"]


@pytest.mark.parametrize("name", EXCESSES)
def test_input_past_a_limit_is_refused_within_a_second(container, name):
    with Wire(container.target) as wire, wire.session():
        wire.prepare(adder())  # the helper process is up
        method, requests = EXCESSES[name](wire)
        start = time.monotonic()
        with pytest.raises(grpc.RpcError, match=r"RESOURCE_EXHAUSTED|INVALID_ARGUMENT"):
            wire.send(method, *requests)
        print(f"{name}: {(seconds := time.monotonic() - start):.2f} s")
    assert seconds < 1


@pytest.mark.parametrize(("kind", "seed", "count"), BATCHES)
def test_mutants_under_the_cap(container, kind, seed, count):
    with Wire(container.target) as wire:
        getattr(fuzzer := Fuzzer(wire, seed), kind)(count)
    assert fuzzer.faults == []


@pytest.mark.parametrize(("option", "cause"), [("tmpfs-size=64k", "No space"), ("ro=true", "Read-only")])
def test_a_useless_cache_disk_costs_only_the_cache_and_sigterm_ends_cleanly(option, cause):
    with started(f"--mount=type=tmpfs,destination=/var/cache/nnhal,U=true,{option}") as container:
        with connect(container.target) as device:
            model = device.prepare(data_file("models/tiny_vww96_f32.tflite"))
            assert model.run(np.zeros((1, 96, 96, 3), np.float32))[0].sum() == pytest.approx(1)
        assert cause in container.records("warning")[0]["message"]
        run(*PODMAN, "stop", container.id)
        assert run(*PODMAN, "wait", container.id).stdout == "0\n"


def test_as_it_comes_the_image_refuses_to_serve_the_network():
    result = run(*PODMAN, "run", "--rm", *CONFINED[1:], "--network=none", IMAGE, check=False, timeout=60)
    assert result.returncode == 1
    assert "nnhal token" in result.stderr


def accept(arguments=(), variables=None):
    """The server takes these settings, with the image's own."""
    with mock.patch.dict(os.environ, {"NNHAL_LISTEN": "0.0.0.0:50051", **(variables or {})}):
        refuse_exposure(Settings(**serve.make_context("serve", list(arguments)).params))


def test_the_manifests_build_and_match_the_schemas():
    resources = list(yaml.safe_load_all(run("kustomize", "build", "deploy/kubernetes").stdout))
    for resource in resources:
        kubernetes_validate.validate(resource, "1.33", strict=True)
    by_kind = {resource["kind"]: resource for resource in resources}
    assert set(by_kind) == {"Deployment", "Service", "HorizontalPodAutoscaler", "PodDisruptionBudget"}
    [pod] = by_kind["Deployment"]["spec"]["template"]["spec"]["containers"]
    accept(pod["args"][1:])
    numbers = {port["name"]: port["containerPort"] for port in pod["ports"]}
    routes = {port["port"]: numbers[port["targetPort"]] for port in by_kind["Service"]["spec"]["ports"]}
    assert routes[image_direct_port()] == image_direct_port()


def test_the_compose_file_is_valid():
    services = yaml.safe_load(run("docker-compose", "-f", "deploy/compose.yaml", "config").stdout)["services"]
    for replica in "ab":
        variables = {name: str(value) for name, value in services[replica]["environment"].items()}
        assert {name.removeprefix("NNHAL_").lower() for name in variables} <= set(vars(Settings()))
        accept(variables=variables)
        port = variables["NNHAL_DIRECT_LISTEN"]
        assert {each["published"]: each["target"] for each in services["haproxy"]["ports"]}[port] == int(port)
        assert re.search(
            rf'bind .*:{port}}}"\n.*-{replica}:{port}}}', (ROOT / "deploy/haproxy.cfg").read_text()
        )
