"""A loopback TCP proxy for a single plaintext broker. It can withhold responses, as a broker that hangs does."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

import pytest


def _read_frames(connection):
    """Each Kafka request or response, with its length prefix."""
    with suppress(OSError), connection.makefile("rb") as stream:
        while prefix := stream.read(4):
            yield prefix + stream.read(int.from_bytes(prefix))


def _encode_address(host, port):
    return host.encode() + port.to_bytes(4)


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(self.server.broker_address) as broker:
            threading.Thread(target=self._forward_responses, args=[broker], daemon=True).start()
            for frame in _read_frames(self.request):
                broker.sendall(frame)
            broker.shutdown(socket.SHUT_RDWR)

    def _forward_responses(self, broker):
        """Replaces the advertised port in metadata, or clients would connect to the broker directly."""
        proxy = self.server
        host, port = proxy.broker_address
        with suppress(OSError):
            for frame in _read_frames(broker):
                proxy.responding.wait()
                self.request.sendall(frame.replace(_encode_address(host, port), _encode_address(host, proxy.port)))


class BrokerProxy(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, broker_address):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.broker_address, self.port = broker_address, self.server_address[1]
        self.bootstrap = f"127.0.0.1:{self.port}"
        self.responding = threading.Event()
        self.responding.set()

    @contextmanager
    def withhold_responses(self):
        """Requests still reach the broker."""
        self.responding.clear()
        try:
            yield
        finally:
            self.responding.set()


@contextmanager
def start_proxy(service):
    """Writes proxied.toml, with which a client of the service's app connects through the proxy."""
    broker, *other_brokers = service.admin.list_topics(timeout=30).brokers.values()
    if other_brokers or broker.host not in ("127.0.0.1", "localhost"):
        pytest.skip("needs a single broker on loopback")
    with BrokerProxy((broker.host, broker.port)) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        config = f'app = "{service.app}"\nkafka."bootstrap.servers" = "{proxy.bootstrap}"'
        (service.directory / "proxied.toml").write_text(config)
        try:
            yield proxy
        finally:
            proxy.shutdown()
