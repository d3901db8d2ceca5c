import hashlib
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedplat
from fedplat.deployment.audit import AuditLog, read_audit


def written(count=4):
    log = AuditLog(Path(tempfile.mkdtemp(dir=".")))
    for number in range(count):
        log.note("sent", job=1, kind="update", bytes=number, sha256="\u2028 \n" * 600 * number)
    return log


def test_a_hash_is_of_its_line_without_it_and_the_next_line_holds_it():
    first, second = written(2).path.read_bytes().splitlines()
    assert hashlib.sha256(first.rpartition(b', "hash"')[0] + b"}").hexdigest() == json.loads(second)["prev"]


@given(st.data())
def test_any_changed_byte_is_found(data):
    text = bytearray((log := written(2)).path.read_bytes())
    text[data.draw(st.integers(0, len(text) - 2))] ^= data.draw(st.integers(1, 255))
    log.path.write_bytes(text)
    with pytest.raises(fedplat.RunError, match="line"):
        fedplat.audit(log.path)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=5))
def test_lines_that_are_removed_repeated_or_moved_are_found(order):
    head, lines = fedplat.audit((log := written()).path)["head"], log.path.read_bytes().splitlines(keepends=True)
    log.path.write_bytes(b"".join(lines[place] for place in order))
    if order != [0, 1, 2, 3]:
        with pytest.raises(fedplat.RunError, match=r"does not follow|cut short"):
            fedplat.audit(log.path, head=head)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=3))
def test_a_crash_in_a_write_loses_no_entry_before_it(cuts):
    log = written(1)
    for cut in cuts:
        before = log.path.read_bytes()
        log.note("cut", filler="x" * 5000)
        whole = log.path.read_bytes()
        log.path.write_bytes(kept := whole[: len(before) + int(cut * (len(whole) - len(before)))])
        assert next(read_audit(log.path))["event"] == "sent"
        log.note("after")
        assert log.path.read_bytes().startswith(kept)
    assert sum(entry["event"] == "after" for entry in read_audit(log.path)) == len(cuts)


def test_a_changed_last_line_is_not_passed_off_as_a_crash():
    log = written(2)
    log.path.write_bytes(log.path.read_bytes().replace(b'"bytes": 1', b'"bytes": 2'))
    with pytest.raises(fedplat.RunError, match="has been changed"):
        log.note("sent")


def test_several_writers_share_one_chain():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: AuditLog(Path()).note("started"), range(40)))
    assert fedplat.audit(".")["entries"] == 40


def test_a_hubs_log_shows_what_a_sites_has_lost():
    site, hub = written(0), written(0)
    site.note("started", site="a")
    kept, message = site.path.read_bytes(), {"job": 1, "kind": "update", "bytes": 9, "sha256": "f00"}
    hub.note("anchored", site="a", head=site.note("sent", **message))
    hub.add([{"event": "received", "site": name, **message} for name in "ab"])
    assert fedplat.audit(site.path, hub=hub.path)["shared_with_hub"] == 2
    site.path.write_bytes(kept)
    assert fedplat.audit(site.path)["entries"] == 1
    with pytest.raises(fedplat.RunError, match="lacks what entry 1 of"):
        fedplat.audit(site.path, hub=hub.path)
