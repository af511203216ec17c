"""Release 1.0.1. Copy it over prices.py."""

EUROS_PER_UNIT = {"EUR": 1.0, "USD": 0.9}


def convert_to_cents(amount: str, currency: str) -> int:
    return round(float(amount.replace(",", ".")) * EUROS_PER_UNIT[currency] * 100)
