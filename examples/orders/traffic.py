"""Orders to send. `python traffic.py [BOOTSTRAP]` creates the two topics and sends the demo's 20."""

import json
import sys

from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic


def create_order(number: int, **changes: object) -> tuple[str, bytes]:
    fields = {"order": number, "amount": f"{10 + number * 7 % 90}.00", "currency": "EUR", **changes}
    return f"customer-{number % 7}", json.dumps(fields).encode()


def story() -> list[tuple[str, bytes]]:
    """Order 5 recovers on its third attempt, and order 12 triggers the bug."""
    overrides = {5: {"timeouts": 2}, 12: {"amount": "12,50"}}
    return [create_order(number, **overrides.get(number, {})) for number in range(1, 21)]


def live(number: int) -> tuple[str, bytes]:
    """Most orders succeed. Some succeed on a retry, and some become dead letters, with three different causes."""
    if number % 23 == 0:
        return create_order(number, currency="CHF")
    if number % 26 == 0:
        key, value = create_order(number)
        return key, value[:-9]  # truncated JSON
    if number % 29 == 0:
        return create_order(number, timeouts=9)
    return create_order(number, timeouts=1) if number % 5 == 0 else create_order(number)


if __name__ == "__main__":
    kafka = {"bootstrap.servers": sys.argv[1] if len(sys.argv) > 1 else "localhost:9092"}
    admin = AdminClient(kafka)
    for topic in {"orders", "invoices"} - admin.list_topics(timeout=10).topics.keys():
        admin.create_topics([NewTopic(topic, 4)])[topic].result()
    producer = Producer(kafka)
    for key, value in story():
        producer.produce("orders", value, key)
    sys.exit("Some orders were still undelivered after 30 s." if producer.flush(30) else 0)
