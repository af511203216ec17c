"""The examples in the previous release's documentation pass, unchanged, against the current source."""

from tests.support.doc_examples import find_examples, run_example
from tests.support.release import extract_release


def test_released_examples_pass_unchanged(tmp_path, subtests):
    examples = find_examples(extract_release(tmp_path))
    assert examples
    for example_id, code in examples.items():
        with subtests.test(example_id):
            run_example(code)
