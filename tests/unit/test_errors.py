"""The public exception classes."""

import pickle

import topology
from topology import RetryAfter, errors


def test_retry_after_survives_pickling():
    error = pickle.loads(pickle.dumps(RetryAfter(120, "throttled")))
    assert (type(error), error.delay_ms, str(error)) == (RetryAfter, 120_000, "throttled")


def test_every_exception_is_exported_by_the_package():
    definitions = {
        name: value for name, value in vars(errors).items() if getattr(value, "__module__", "") == errors.__name__
    }
    exceptions = {name: value for name, value in definitions.items() if isinstance(value, type)}
    assert {name: getattr(topology, name) for name in exceptions} == exceptions
