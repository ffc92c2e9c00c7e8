"""`batchwire health`: asks a server's gRPC health service whether it is serving."""

import argparse

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from batchwire import Unavailable
from batchwire._shared.addresses import is_unix, split_address

PORT = 7421
TIMEOUT_S = 3.0


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "address",
        nargs="?",
        default=f"127.0.0.1:{PORT}",
        metavar="ADDR",
        help="its --health-listen address, or its --listen address if that has no TLS (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> None:
    address = arguments.address
    if not is_unix(address):
        split_address(address)
        address += "" if ":" in address.rpartition("]")[2] else f":{PORT}"
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), TIMEOUT_S)
        except grpc.RpcError as error:
            raise Unavailable(f"No answer from {address}: {error.details()}") from None
    status = health_pb2.HealthCheckResponse.ServingStatus.Name(answer.status)
    if status != "SERVING":
        raise Unavailable(f"{address} is {status}: it is starting, or shutting down.")
    print(status)
