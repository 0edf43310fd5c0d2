import socket
import socketserver
import threading
import time

import pytest

from benchmarks.proxy import Proxy


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(65_536):
            self.request.sendall(data)


@pytest.fixture(scope="module")
def echo():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Echo) as server:
        server.handle_error = lambda *_: None  # resets are expected
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def dial(proxy):
    return socket.create_connection(proxy.target.split(":"))


def seconds_to_echo(proxy, data):
    start = time.monotonic()
    with dial(proxy) as connection, connection.makefile("rb") as replies:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        assert replies.read() == data
    return time.monotonic() - start


def test_it_delays_and_counts_both_ways(echo):
    with Proxy(echo, delay=0.03) as proxy:
        assert seconds_to_echo(proxy, b"hello") >= 0.06
        assert proxy.bytes_to_server == proxy.bytes_to_client == 5


def test_it_caps_the_bandwidth(echo):
    with Proxy(echo, megabits=8) as proxy:
        assert seconds_to_echo(proxy, bytes(range(250)) * 400) >= 0.1


def test_a_stall_loses_nothing(echo):
    with Proxy(echo) as proxy:
        proxy.stall(0.15)
        assert seconds_to_echo(proxy, b"hello") >= 0.1


def test_a_reset_breaks_open_connections_only(echo):
    with Proxy(echo) as proxy, dial(proxy) as connection:
        connection.sendall(b"a")
        assert connection.recv(1) == b"a"
        proxy.reset()
        with pytest.raises(ConnectionResetError):
            connection.recv(1)
        seconds_to_echo(proxy, b"again")
