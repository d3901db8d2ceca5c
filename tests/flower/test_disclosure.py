"""A site's rows stay at the site."""

import logging
import stat
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedplat
from fedplat.config.load import Layer, resolve
from fedplat.core.errors import JobRefused
from fedplat.core.names import folded
from fedplat.data.preprocessing import LoadOptions
from fedplat.data.tables.loading import SiteTable
from fedplat.data.tables.source import Table
from fedplat.deployment.job import JobSpec
from fedplat.runner.job import offered_job, policy_of
from tests.helpers import clients_of, weight_gap
from tests.processes import free_port, status_of, until
from tests.threads import deploy, site_of

TABLE = {"data": {"kind": "table", "label": "outcome", "clients": 2}}


def write(name, **columns):
    rows = zip(*columns.values(), strict=True)
    Path(name).write_text("".join(",".join(map(str, row)) + "\n" for row in (columns, *rows)))
    return name


def visits(name, rows=60, **more):
    usual = {
        "age": [20 + row % 47 for row in range(rows)],
        "outcome": [("ill", "well")[row % 2] for row in range(rows)],
    }
    return write(name, **usual | more)


def sent(path, min_rows=10, **settings):
    return SiteTable.of(Table(label="outcome", **settings), Path(path), 0, 0, LoadOptions(min_rows=min_rows)).summary


def holders(words, *folders):
    files = (file for folder in folders for file in Path(folder).rglob("*") if file.is_file())
    return [str(file) for file in files if words.encode() in file.read_bytes()]


@given(st.lists(st.integers(0, 14), min_size=1, max_size=5), st.integers(0, 20), st.integers(1, 12))
def test_a_name_or_a_statistic_leaves_only_with_enough_rows_behind_it(counts, measured, min_rows):
    words = [f"word-{'abcde'[place]}" for place, count in enumerate(counts) for _ in range(count)] + ["word-z"]
    values = [97 if row < measured else "" for row in range(len(words))]
    summary = sent(write("site.csv", kind=words, level=values, outcome=words), min_rows)
    common = sorted({word for word in words if words.count(word) >= min_rows})
    assert (summary.categories.get("kind", []), summary.classes) == (common, common)
    assert ("97" in repr(summary)) == (min(measured, len(words)) >= min_rows)
    assert summary.rows == len(words) * (len(words) >= min_rows)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Patient Name", ["Ash", "Birch"] * 120),
        ("who", [f"person {letter}" for letter in "abcdefghijklmnopqrst"] * 12),
        ("contact", ["a@example.org", "b@example.org"] * 120),
        ("ref", ["AB-204871", "AB-990312"] * 120),
        ("patient_id", [1, 2] * 120),
        ("PatientName", ["Ash", "Birch"] * 120),
        ("SUBJID", list(range(240))),
        ("seen", ["Red Ash", "Silver Birch", "White Cedar", "Sweet Gum"] * 60),
        ("ref", ["P001", "P002", "P017"] * 80),
        ("ref", [4471902] * 240),
    ],
)
def test_a_column_of_identifiers_does_not_leave(name, values):
    summary = sent(path := visits("site.csv", 240, **{name: values}))
    assert (summary.withheld, [*summary.numbers, *summary.categories]) == ([folded(name)], ["age"])
    assert not sent(path, not_identifiers=[name]).withheld


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((name, [3, 4] * 120) for name in ("patient_type", "valid", "lipid", "age_of_patient", "years_at_address")),
        ("student", ["yes", "no"] * 120),
        ("is_active_member", [0, 1] * 120),
        ("account", [0.5, 12.25] * 120),
        ("drug_name", ["aspirin", "heparin"] * 120),
        ("band", ["18 - 29", "100-199", "<100000"] * 80),
        ("stage", ["Stage One", "Stage Two", "Stage Three", "Stage Four"] * 60),
        ("month", list("abcdefghijkl") * 20),
        ("illness", ["flu", "cold"] * 100 + [f"rare {number}" for number in range(40)]),
    ],
)
def test_ordinary_columns_are_no_identifiers(name, values):
    assert not sent(visits("site.csv", 240, **{name: values})).withheld


def test_one_rows_value_cannot_be_worked_out_from_the_sums():
    assert sent(visits("site.csv", viral_load=[0] * 59 + [48213])).numbers["viral_load"] == (60, 0, 0)


def test_a_row_that_passes_for_a_header_does_not_leave():
    Path("site.csv").write_text("Red Ash,71,outcome\n" + "Birch,50,outcome\nCedar,40,well\n" * 20)
    with pytest.raises(fedplat.InputError, match="may be a row of data"):
        sent("site.csv")


def test_nothing_rare_reaches_the_server_or_another_site(caplog):
    names = [f"North-{'abcdefghijklmnopqrst'[row % 20]}" for row in range(300)]
    own = [
        visits("a.csv", 300, holder=names, diagnosis=["kuru", *["angina"] * 299]),
        visits("b.csv", 60, holder=["South"] * 60, diagnosis=["flu"] * 60),
        write("c.csv", age=[97], outcome=["dead"], holder=["Only-Row"], diagnosis=["rabies"]),
    ]
    run = deploy(TABLE | {"data.clients": 3}, own=own)
    for words in ("North-", "South", "kuru", "Only-Row", "rabies", "dead"):
        assert holders(words, run.path, "state-0", "state-1") == []
    assert holders("angina", run.path, "state-1")
    assert {task["client"] for task in run.tasks()} == {0, 1}
    assert "fewer than deploy.min_rows" in caplog.text


def test_a_simulation_says_what_sites_would_keep_and_listing_makes_them_agree(simulate, caplog):
    Path("sites").mkdir()
    own = [
        visits(f"sites/{n}.csv", diagnosis=["kuru"] * 3 + ["flu"] * 57, outcome=["x"] * 4 + ["y", "z"] * 28)
        for n in "ab"
    ]
    with caplog.at_level(logging.WARNING):
        simulate(TABLE | {"data.path": "sites"})
    assert [words for words in ("would give other features", "'kuru'", "class 'x'") if words not in caplog.text] == []
    caplog.clear()
    listed = TABLE | {"data.categories.diagnosis": ["flu", "kuru"], "data.classes": {"x": ["x"], "y": ["y", "z"]}}
    simulated = simulate(listed | {"data.path": "sites", "engine.kind": "sequential"})
    assert "Real sites" not in caplog.text
    assert weight_gap(deploy(listed, own=own), simulated) == 0


def test_small_scores_and_label_counts_stay():
    settings = {"data": {"kind": "own", "shape": [4], "classes": 3}, "evaluate.holdout": 0.2}
    assert [score["client"] for score in deploy(settings, own=clients_of([30, 60])).client_scores()] == [1]
    ((inputs, labels),) = clients_of([20])
    labels[:], labels[0], labels[1] = 0, 1, 2
    with ExitStack() as stack:
        site = site_of(stack, 0, {"strategy.clustering": "balanced"}, data=(inputs, labels))
        assert site._introduce(JobSpec(classes=3), b"").label_counts == [20, 0, 0]


def test_a_large_site_counts_in_full_unless_it_is_capped(simulate):
    (*own, test), settings = clients_of([20, 20, 900, 30]), {"train.batch_size": 900, "data.clients": 3}
    simulated = simulate({"train.batch_size": 900, "engine.kind": "sequential"}, data=own, test_data=test)
    assert weight_gap(deploy(settings, own=own, test_data=test), simulated) < 1e-6
    capped = deploy(settings | {"deploy.max_samples": 100}, own=own, test_data=test)
    assert {task["samples"] for task in capped.tasks()} == {20, 100}


PRIVATE = {"rounds": 5, "clients_per_round": 2, "data.clients": 10, "privacy": {"noise": 2.0}}
GROUPED = TABLE | {"data.classes": {"well": [0], "ill": [1, 2]}}


def agree(site, server, preprocessing=""):
    """A `preprocessing` of None is for a server that asks for statistics."""
    from_data = {} if preprocessing is None else {"classes": 2, "preprocessing": preprocessing}
    job = offered_job(resolve([Layer.of(server)])).model_copy(update=from_data)
    policy_of(resolve([Layer.of(site)]), has_partition=False).check(job)


@pytest.mark.parametrize(
    ("site", "server", "words"),
    [
        (PRIVATE, {}, "adds no noise"),
        (PRIVATE, PRIVATE | {"privacy.noise": 1.0}, "privacy.noise is 1"),
        (PRIVATE, PRIVATE | {"privacy.delta": 0.01}, "privacy.delta"),
        (PRIVATE, PRIVATE | {"privacy.keep_records": True}, "keeps records"),
        (PRIVATE, PRIVATE | {"rounds": 6}, "number of rounds"),
        (PRIVATE, PRIVATE | {"clients_per_round": 3}, "share of clients"),
        (PRIVATE | {"privacy.max_epsilon": 2.0}, PRIVATE | {"rounds": 500}, "epsilon"),
        (GROUPED, GROUPED | {"data.classes": {"well": [0, 1], "ill": [2]}}, "data.classes"),
        (GROUPED, TABLE, "data.classes"),
        (TABLE, TABLE | {"data.label": "ward"}, "data.label"),
        (TABLE, TABLE | {"task.kind": "regression"}, "task.kind"),
        ({"labels.groups": 2}, {}, "labels"),
    ],
)
def test_a_site_refuses_a_server(site, server, words):
    with pytest.raises(JobRefused, match=words):
        agree(site, server)


def test_it_accepts_more_privacy_and_another_spelling():
    agree(PRIVATE, PRIVATE | {"privacy.noise": 3.0, "rounds": 2})
    agree(PRIVATE | {"privacy.max_epsilon": 8.0}, PRIVATE | {"rounds": 6})
    agree(GROUPED, GROUPED | {"data.label": "OUTCOME", "data.classes": {"ill": ["2", 1.0], "well": [0]}})
    with pytest.raises(JobRefused, match="send none"):
        agree(TABLE | {"data.preprocessing": "public.json"}, TABLE, None)


@pytest.fixture
def job(start):
    """Starts a server for tables, and gives the function that starts a site."""

    def serve(*settings):
        Path("job.toml").write_text(
            'rounds = 2\nmodel = "linear"\n[data]\nkind = "table"\nlabel = "outcome"\nclients = 2'
        )
        address = f"127.0.0.1:{free_port()}"
        server = start("server", "server", "job.toml", "--listen", address, "--out", "run", *settings)
        client = ("client", "job.toml", "--server", address)
        return server, lambda n, *more: start(f"site-{n}", *client, "--number", n, "--state", f"state-{n}", *more)

    return serve


def test_refusals_come_before_any_data_and_the_status_shows_who_has_answered(job):
    server, site = job()
    assert until(lambda: status_of("run"))["state"] == "waiting"
    secret = visits("secret.csv", diagnosis=["kuru"] * 60)
    refusing = site(0, "--data", secret, "--set", "data.classes={ill=['well'],well=['ill']}")
    assert (refusing.status(), "data.classes" in refusing.log, "summed up" in server.log) == (2, True, False)
    site(1, "--data", visits("b.csv"))
    assert [(c["client"], c["samples"]) for c in until(lambda: status_of("run")["clients"])] == [(1, 48)]
    assert (site(0, "--data", "b.csv").status(), server.status()) == (0, 0)
    for path in (Path("state-0"), *Path("state-0").iterdir()):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


def test_an_error_tells_the_server_its_kind_alone(job):
    fedplat.inspect(visits("public.csv"), overrides={"data.label": "outcome", "data.clients": 1}, save="public.json")
    server, site = job("--set", "data.preprocessing=public.json")
    failing = site(0, "--data", visits("ward7.csv", 61, outcome=["ill"] * 60 + ["record 4471902"]))
    assert (failing.status(), "4471902" in failing.log, "ward7" in failing.log) == (2, True, True)
    server.says("Its own log has the cause")
    assert [words for words in ("4471902", "ward7") if words in server.log or holders(words, "run")] == []


def test_a_job_names_no_column_of_a_table_and_stays_short():
    table = TABLE | {"data.ignore": ["patient_name"], "data.categories": {"code": list(range(10_000))}}
    drift = {"labels.drift": [{"round": 2, "change": "mix", "clients": [0] * 10_000}]}
    text = offered_job(resolve([Layer.of(table | drift)]), has_partitions=True).model_dump_json()
    assert ("patient_name" in text, '"code' in text, len(text) < 2000) == (False, False, True)
