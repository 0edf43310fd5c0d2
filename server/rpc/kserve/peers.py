"""Which user of this host a call comes from. gRPC gives no descriptor to ask, only the peer's address."""

import contextlib
import ipaddress
import os
import socket
import stat
import struct
import sys
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from nnhal.hal import HalError
from nnhal.hal.errors import invalid

# From a peer's address to its user's id. It raises where that cannot be established.
UserOf: TypeAlias = Callable[[str], int]

# Linux's sock_diag: a netlink header and an inet_diag_req_v2, answered by a header and an inet_diag_msg.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_QUERY = struct.Struct("=IHH8x BB2xI 2s2s16s16s4x8s")
_ANSWER = struct.Struct("=4xH10x xB2x 48x 12xI4x")  # the type, the state and the user
_NO_COOKIE = b"\xff" * 8
_ESTABLISHED = 1
_NOBODY = 65_534  # which also stands for every user whom this user namespace has no number for
_FAMILIES = {"ipv4": socket.AF_INET, "ipv6": socket.AF_INET6}


def users_at(address: str, *, behind_proxy: bool) -> UserOf:
    """For a server that has just bound the address."""
    if behind_proxy:
        return _refusing("the server is behind a proxy (--behind-tls-proxy), which hides who is calling")
    if sys.platform != "linux":
        return _refusing("only Linux tells who is calling")
    if address.startswith("unix:"):
        return _PrivateSocket(Path(urllib.parse.unquote(address.removeprefix("unix:")))).user_of
    name, _, port = address.rpartition(":")
    found = socket.getaddrinfo(name.strip("[]"), port, type=socket.SOCK_STREAM)
    hosts = {ipaddress.ip_address(place[0]) for *_, place in found}
    if name == "localhost":
        hosts.add(ipaddress.ip_address("::1"))  # gRPC binds it even where /etc/hosts leaves it out
    if any(host.is_unspecified for host in hosts) or len({host.version for host in hosts}) < len(hosts):
        # Two users could then call from one address and port, each to another address of ours.
        return _refusing(f"{name} is several addresses, so connections cannot be told apart: listen on one")
    return _TcpPort({f"ipv{host.version}": host.packed for host in hosts}, int(port)).user_of


class _TcpPort:
    """The kernel knows who made each socket. It is asked every time, since ports pass from user to user."""

    def __init__(self, hosts: dict[str, bytes], port: int) -> None:
        self._hosts = hosts
        self._port = port.to_bytes(2)

    def user_of(self, peer: str) -> int:
        # A socket that has been closed is said to be root's, and a missing one may match a listener.
        kind, state, user = _ANSWER.unpack_from(self._look_up(peer).ljust(_ANSWER.size, b"\0"))
        if kind != _SOCK_DIAG_BY_FAMILY or state != _ESTABLISHED:
            raise _refusal("the call is not from this host, or not from the server's network namespace")
        if user == _NOBODY:
            raise _refusal("the caller's user is nobody, or is unknown in the server's user namespace")
        return int(user)

    def _look_up(self, peer: str) -> bytes:
        """What the kernel has on the peer's end of the connection."""
        scheme, _, address = peer.partition(":")
        if scheme not in self._hosts:
            return b""
        family, (name, _, port) = _FAMILIES[scheme], address.rpartition(":")
        try:
            host = socket.inet_pton(family, urllib.parse.unquote(name).strip("[]"))
            ends = int(port).to_bytes(2), self._port, host, self._hosts[scheme]
            header = _QUERY.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST
            with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
                kernel.send(
                    _QUERY.pack(*header, family, socket.IPPROTO_TCP, 1 << _ESTABLISHED, *ends, _NO_COOKIE)
                )
                return kernel.recv(4096, socket.MSG_DONTWAIT)
        except OSError as error:
            raise _refusal(f"the kernel does not tell who is calling ({error})") from error


class _PrivateSocket:
    """A Unix socket's peers have no address, so their user is known only if no other could connect."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._at_first = self._last_change_if_private()

    def user_of(self, peer: str) -> int:
        if self._at_first is None or self._last_change_if_private() != self._at_first:
            raise _refusal("other users may have connected to this Unix socket, and cannot be told apart")
        return os.geteuid()

    def _last_change_if_private(self) -> int | None:
        with contextlib.suppress(OSError):
            file, folder = self._path.lstat(), self._path.parent.stat()
            hidden = folder.st_uid == os.geteuid() and not folder.st_mode & (stat.S_IXGRP | stat.S_IXOTH)
            if hidden or not file.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                return file.st_ctime_ns
        return None


def _refusing(reason: str) -> UserOf:
    def user_of(peer: str) -> int:
        raise _refusal(reason)

    return user_of


def _refusal(reason: str) -> HalError:
    return invalid(f"shared memory is only for its owner on the server's host, but {reason}")
