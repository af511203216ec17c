"""Release 1.0.0, with a bug: some shops write a decimal comma."""

EUROS_PER_UNIT = {"EUR": 1.0, "USD": 0.9}


def convert_to_cents(amount: str, currency: str) -> int:
    return round(float(amount) * EUROS_PER_UNIT[currency] * 100)
