"""A liveness probe: succeeds unless the node on a port of this host is dead or frozen.

It only starts a TLS handshake, which gRPC answers without the GIL. So a node passes while it
recovers its journal, waits for its neighbour or runs a long kernel: a restart helps none of these.
Nothing is sent or believed, so it needs no credentials, and a change of them kills no node.
"""

from __future__ import annotations

import socket
import ssl

import click


@click.command()
@click.argument("port", type=click.IntRange(1, 65535))
@click.option("--timeout", type=float, default=10, show_default=True, metavar="SECONDS")
def main(port: int, timeout: float) -> None:
    """Succeed if the node on this host's PORT answers a TLS greeting."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    # Under this version, the node's refusal of a stranger comes only after the handshake.
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.set_alpn_protocols(["h2"])
    try:
        with socket.create_connection(("127.0.0.1", port), timeout) as connection:
            context.wrap_socket(connection).close()
    except OSError as error:
        raise click.ClickException(f"no node answers on port {port}: {error}") from None


if __name__ == "__main__":
    main()
