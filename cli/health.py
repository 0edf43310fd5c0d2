"""`nnhal health`."""

import click
import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from nnhal.cli.options import ServerOptions, server_options
from nnhal.protos.status import from_grpc
from nnhal.server.settings import Settings


@click.command()
@server_options
@click.option("--timeout", type=click.FloatRange(min=0), default=3.0, help="Seconds to wait for the answer.")
def health(server: ServerOptions, timeout: float) -> None:
    """Exit with 0 if a running server is ready. It starts none: the target defaults to 127.0.0.1:50051."""
    with server.endpoint(Settings.listen).channel() as channel:
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout)
        except grpc.RpcError as error:
            raise from_grpc(error) from None
    click.echo(reply.ServingStatus.Name(reply.status))
    raise SystemExit(int(reply.status != reply.SERVING))
