"""A program written against the release runs unchanged, and gets the release's numbers."""

import json
import runpy

import pytest
from runs import TESTS

pytestmark = pytest.mark.slow

RELEASE = TESTS / "fixtures/release-09ba105"
PROGRAM = runpy.run_path(str(RELEASE / "program.py"))
EXPECTED = json.loads((RELEASE / "expected.json").read_text())


def assert_holds(found, expected, place):
    """A later release may add fields, and another processor may round in another way."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert_holds(found[name], value, f"{place}.{name}")
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_holds(*pair, f"{place}[{index}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-5), place
    else:
        assert found == expected, place


@pytest.mark.parametrize("part", PROGRAM["PARTS"], ids=lambda part: part.__name__)
def test_a_program_for_the_release_gives_the_same_results(part, tmp_path):
    assert_holds(PROGRAM["run"](part, tmp_path), EXPECTED[part.__name__], part.__name__)
