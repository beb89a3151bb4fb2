"""Runs first in each of the test's Ray workers."""


def install():
    """A replica opens one gRPC port on every interface, and Ray 2.61 has no setting for that."""
    from ray._common import tls_utils

    add_port = tls_utils.add_port_to_grpc_server
    tls_utils.add_port_to_grpc_server = lambda server, address: add_port(
        server, address.replace("[::]", "127.0.0.1")
    )
