"""A hub and a site as the commands that users type."""

import json
import os
import pty
import signal
from pathlib import Path

import psutil
import pytest
import tomli_w

import fedplat
from tests.federation import TABLE, write_clinic
from tests.processes import free_port, until

AT_A_TERMINAL = "import os, sys; os.setsid(); os.dup2(os.open({!r}, os.O_RDWR), 0); sys.stdin = open(0)"


@pytest.mark.slow
def test_from_a_new_folder_to_a_job_that_outlasts_a_kill(start):
    Path("e.toml").write_text(tomli_w.dumps(TABLE | {"rounds": 150}))
    serve = ("hub", "hub", "--address", free_port(), "--health", 0, "--metrics", 0, "--invite", "a", "--json-logs")
    hub = start("hub", *serve)
    hub.says("Listening")
    (token,) = (line.split()[1] for line in hub.log.splitlines() if line.startswith("a "))
    assert start("enrol", "enrol", token, "--data", f"clinics={write_clinic('a')}", "--columns", "all").status() == 0
    keyboard, terminal = pty.openpty()
    site = start("site", "site", prelude=AT_A_TERMINAL.format(os.ttyname(terminal)))
    submit = start("submit", "submit", "e.toml", "--hub", "hub", "--wait")
    watch = until(lambda: "Submitted" in submit.log and start("watch", "status", "hub", "--job", 1, "--watch"))
    watch.says("a person has yet to approve")
    site.says("Approve job 1?")
    os.write(keyboard, b"yes\n")
    hub.says("Round 3 of")
    assert {json.loads(line)["job"] for line in hub.log.splitlines() if not line.startswith("a ")} == {None, 1}
    family = psutil.Process(hub.pid).children(recursive=True)
    hub.kill()
    until(lambda: not any(own.is_running() and own.status() != psutil.STATUS_ZOMBIE for own in family))
    again = start("again", *serve)
    assert (submit.status(), watch.status(), "Each token" in again.log) == (0, 0, False)
    assert "Finished after round 150" in submit.log
    assert "is finished" in watch.log
    for name, arguments, said in (
        ("jobs", ["hub", 1], "accepted"),
        ("jobs", ["site.toml"], "trains the model linear"),
        ("status", ["hub"], "1 of 1 site"),
        ("audit", ["site.toml", "--hub", "hub"], "is intact"),
        ("preview", ["site.toml", "e.toml"], "Nothing has been sent"),
    ):
        command = start(name, name, *arguments)
        assert (command.status(), said in command.log) == (0, True), command.log
    for process in (again, site):
        os.kill(process.pid, signal.SIGTERM)
        assert process.status() == 130
    assert fedplat.jobs("hub")[0]["state"] == "finished"
