"""Functions that the tests on the Harness share."""

from topology import Fatal


async def raise_fatal(record):
    raise Fatal("invalid")


def run_backlog(harness, values):
    """Append all `values` to the source before the handler runs, then process them."""
    for value in values:
        harness.send(value, run=False)
    harness.advance("0s")


def get_values(records):
    return [record.value for record in records]


def get_output_values(harness):
    return [output.value.decode() for output in harness.outputs]
