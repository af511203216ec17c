"""A minimal Schema Registry on loopback, which can fail or withhold its responses."""

import json
import os
import re
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

ORDER_SCHEMA = {
    "type": "record",
    "name": "Order",
    "fields": [{"name": name, "type": "string"} for name in ("sku", "card")],
}
TOPIC_NAME_STRATEGY = {"subject.name.strategy.type": "TOPIC"}


class MockRegistryServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.schemas, self.subjects, self.request_count = [], {}, 0
        self.status = None  # if set, the HTTP status of every response
        self.responding = threading.Event()
        self.responding.set()

    def handle_error(self, *request):
        if not isinstance(sys.exception(), ConnectionError):  # the client timed out and disconnected
            super().handle_error(*request)


class _RequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_json(self, status, body):
        self.server.request_count += 1
        self.server.responding.wait(60)
        if self.server.status:
            status, body = self.server.status, {"error_code": self.server.status, "message": "No"}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_POST(self):
        server, subject = self.server, unquote(urlsplit(self.path).path.split("/")[2])
        schema = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if schema not in server.schemas:
            server.schemas.append(schema)
        server.subjects[subject] = server.schemas.index(schema) + 1
        self.send_json(200, {**schema, "id": server.subjects[subject], "subject": subject, "version": 1})

    def do_GET(self):
        by_id, subject = re.match(r"/schemas/ids/(\d+)|/subjects/([^/]+)/", self.path).groups()
        schema_id = int(by_id) if by_id else self.server.subjects[unquote(subject)]
        if not 0 < schema_id <= len(self.server.schemas):
            return self.send_json(404, {"error_code": 40403, "message": "Schema not found"})
        schema = {**self.server.schemas[schema_id - 1], "id": schema_id, "subject": subject, "version": 1}
        if schema.get("schemaType") == "PROTOBUF" and "format=serialized" not in self.path:
            schema["schema"] = 'syntax = "proto3";'
        self.send_json(200, schema)


@contextmanager
def start_mock_registry():
    with MockRegistryServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.responding.set()
        server.shutdown()


def get_registry_url(server):
    """Tests that need no control over the server run against REGISTRY_URL, if it is set."""
    return os.environ.get("REGISTRY_URL") or server.url


def serialize_avro_order(url, topic):
    serializer = AvroSerializer(SchemaRegistryClient({"url": url}), json.dumps(ORDER_SCHEMA), conf=TOPIC_NAME_STRATEGY)
    return serializer({"sku": "kettle", "card": "4111"}, SerializationContext(topic, MessageField.VALUE))
