"""The console's lookup of a connection's uid."""

import os
import socket
import sys

import pytest

from topology.console.peer import get_peer_uid


@pytest.mark.skipif(sys.platform != "linux", reason="needs sock_diag")
@pytest.mark.parametrize(("host", "family"), [("127.0.0.1", socket.AF_INET), ("::1", socket.AF_INET6)])
def test_peer_uid_is_known_only_for_an_open_connection(host, family):
    try:
        server = socket.create_server((host, 0), family=family)
    except OSError:
        pytest.skip(f"needs the address {host}")
    with server:
        local = server.getsockname()[:2]
        with socket.create_connection(local) as client:
            peer = client.getsockname()[:2]
            assert get_peer_uid(peer, local) == os.geteuid()
        assert get_peer_uid(peer, local) is None
        assert get_peer_uid(local, (host, 1)) is None  # a listener is not a peer
