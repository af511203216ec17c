"""The service: it charges each order, and publishes an invoice."""

import json

from prices import convert_to_cents

from topology import Record


async def charge(record: Record) -> None:
    order = json.loads(record.value or b"")
    cents = convert_to_cents(order["amount"], order["currency"])
    await call_gateway(order, record.attempt)
    record.send("invoices", json.dumps({"order": order["order"], "cents": cents}), key=record.key)


async def call_gateway(order: dict, attempt: int) -> None:
    """Stands in for a payment API. An order says how many of its attempts time out."""
    if attempt <= order.get("timeouts", 0):
        raise TimeoutError(f"the payment gateway did not answer for order {order['order']}")
