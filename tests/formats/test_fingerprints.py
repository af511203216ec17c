"""Errors keep the fingerprints of commit 0c42521, which stored causes, notes, alerts and selections refer to.

The `decode_json` and `task_group` cases include frames of Faust and the standard library, so they also detect an
upgrade of either that changes users' fingerprints.
"""

import pytest

from tests.formats import adapter, scenarios
from tests.formats.fixtures import extract_fields, find_differences, load_fixtures

FINGERPRINTS = load_fixtures("fingerprints")


def assert_error(error, expected):
    assert find_differences(extract_fields(error, adapter.RENAMED_FIELDS), expected) == []


@pytest.mark.parametrize("name", FINGERPRINTS["harness"])
def test_handler_or_decoder_error_keeps_its_fingerprint(name):
    assert_error(scenarios.run_harness_case(name), FINGERPRINTS["harness"][name])


@pytest.mark.parametrize("class_name", FINGERPRINTS["worker"])
def test_error_created_by_the_worker_keeps_its_fingerprint(class_name):
    assert_error(adapter.describe_worker_error(class_name), FINGERPRINTS["worker"][class_name])


@pytest.mark.parametrize("name", FINGERPRINTS["imported"])
def test_imported_error_keeps_its_fingerprint(name):
    assert_error(adapter.describe_imported_error(*scenarios.IMPORT_CASES[name]), FINGERPRINTS["imported"][name])
