"""A server to test channels on, and a client of them that is written from the protocol alone."""

import contextlib
import os
import socket
import struct

import numpy as np

from nnhal.protos.v1 import burst_pb2 as pb
from tests.server.watching import Watched
from tests.servers import admit, eventually

DIRECT = ("tcp", "shm")
TRANSPORTS = ("grpc", *DIRECT)
MB = 2**20
LARGE = (1, 65_536)  # of floats: enough to go through shared memory, and past a reader's staging buffer


def large(value):
    return np.arange(LARGE[1], dtype=np.float32)[None] + value


def links_of(device):
    return device._connection.latest.links


def cut_channels(device):
    """As a firewall might, leaving gRPC alone."""
    for link in list(links_of(device)._links):
        socket.socket.shutdown(link.socket, socket.SHUT_RDWR)


def framed(data=b"", **fields):
    data = data or pb.BurstFrame(**fields).SerializeToString()
    return struct.pack("<I", len(data)) + data


class Rig(Watched):
    """It takes tokens, and keeps nothing that its clients have let go of."""

    def __init__(self, folder, **flags):
        self.tokens_file = folder / "tokens"
        self.tokens = admit(self.tokens_file, "alice", "bob", "carol")
        self.token = self.tokens["alice"]
        super().__init__(folder, tokens=self.tokens_file, session_grace=0, memory_cache_mb=0, **flags)
        self.front = self.processes[1]

    @property
    def direct_port(self):
        return next(each["direct_port"] for each in reversed(self.records()) if "direct_port" in each)

    def waiting(self):
        return self.metric("nnhal_executions_waiting")

    def shared_descriptors(self):
        folder = f"/proc/{self.front.pid}/fd"
        names = []
        for entry in os.scandir(folder):
            with contextlib.suppress(FileNotFoundError):
                names.append(os.readlink(entry))  # noqa: PTH115
        return [name for name in names if "nnhal-region" in name]

    def expect_clean(self):
        eventually(lambda: not self.front_bytes(), 10)
        eventually(lambda: not self.shared_descriptors(), 5)
        assert not self.records("error")
        assert "Traceback" not in self.log.read_text()


def dial(ticket, transport):
    if transport == "tcp":
        return socket.create_connection(("127.0.0.1", ticket.tcp_port), timeout=10)
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(10)
    connection.connect(f"\0nnhal-{ticket.shm_name}")
    return connection


class RawChannel(contextlib.ExitStack):
    def __init__(self, ticket, transport, tls=None):
        super().__init__()
        self.socket, self.proof, self.memory = self.enter_context(dial(ticket, transport)), b"", None
        with contextlib.suppress(OSError):
            if tls:
                self.socket = self.enter_context(tls.wrap_socket(self.socket, server_hostname="127.0.0.1"))
            self.socket.sendall(b"nnhal/1\n" + ticket.ticket)
            if transport == "tcp":
                self.proof = self._read(32)
            else:
                self.proof, descriptors, _, _ = socket.recv_fds(self.socket, 32, 1)
                for self.memory in descriptors:
                    self.callback(os.close, self.memory)
        self.admitted = self.proof == ticket.proof

    def send(self, **fields):
        self.socket.sendall(framed(**fields))

    def receive(self):
        """None once the channel has closed."""
        if len(prefix := self._read(4)) < 4:
            return None
        return pb.BurstReplyFrame.FromString(self._read(*struct.unpack("<I", prefix)))

    def send_until_held_back(self, data, most):
        """How many bytes the server took, of the data over and over."""
        self.socket.settimeout(0.3)
        sent = 0
        with contextlib.suppress(TimeoutError):
            while sent < most:
                sent += self.socket.send(memoryview(data)[sent % len(data) :])
        self.socket.settimeout(10)
        return sent

    def _read(self, count):
        data = bytearray()
        with contextlib.suppress(ConnectionResetError):
            while len(data) < count and (more := self.socket.recv(count - len(data))):
                data += more
        return bytes(data)
