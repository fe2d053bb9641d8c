"""A plain gRPC channel to one of a test's own nodes, as a client in another language would open."""

import grpc


def open_channel(nodes, rank, *, identity=True):
    pem = nodes.credentials.read_bytes()
    credentials = grpc.ssl_channel_credentials(pem, *((pem, pem) if identity else ()))
    options = {
        "grpc.ssl_target_name_override": "herds",
        "grpc.enable_http_proxy": 0,
        "grpc.use_local_subchannel_pool": 1,
        "grpc.initial_reconnect_backoff_ms": 100,
    }
    return grpc.secure_channel(nodes.addresses[rank], credentials, list(options.items()))
