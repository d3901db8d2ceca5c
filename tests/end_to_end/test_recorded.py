"""No change alters a recipe's cohorts, clock, bytes or weights unnoticed."""

import json

import pytest

from tests.end_to_end import recorded

EXPECTED = {line["name"]: line for line in map(json.loads, recorded.RECORDS.read_text().splitlines())}


@pytest.mark.parametrize("name", recorded.CASES)
def test_a_run_gives_what_it_gave_when_it_was_recorded(name):
    run = recorded.run(name, "run")
    found, expected = recorded.record_of(run), EXPECTED[name]
    # Another processor rounds otherwise. A lossy codec may then send another entry, in a few bytes more or less.
    is_lossy = expected["up_bytes"] > 0 and (run.rounds[-1]["density"] is not None or "bits" in run.rounds[-1])
    margin = 0.01 if is_lossy else 1e-9
    assert found["cohorts"] == expected["cohorts"]
    for key in ("clock_s", "up_bytes", "down_bytes"):
        assert found[key] == pytest.approx(expected[key], rel=margin), key
    assert found.get("weights") == pytest.approx(expected.get("weights"), abs=0.05 if is_lossy else 1e-3)
