"""What a site takes and refuses. A preview goes through the same rules as a job, with no hub."""

import datetime
import json
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import fedplat
from fedplat.config.load import Layer, resolve
from fedplat.deployment.offers import Decision
from fedplat.flower.protocol import messages
from fedplat.flower.protocol.content import Content, Message
from fedplat.services.hub.submission import for_sites, offer_of
from fedplat.services.site.decisions import vet
from fedplat.services.site.guards import guarded
from fedplat.services.site.hours import Window
from fedplat.services.site.settings import SiteFile
from fedplat.services.site.splits import Split, check_split
from fedplat.strategies.accounting import composed_epsilon
from tests.federation import COLUMNS, TABLE, write_site

#: Importing it leaves a mark.
TRAP = "from pathlib import Path\nfrom torch.nn import Linear\nPath({!r}).touch()\n"
NET = (
    "from torch import nn\ndef net(input_shape, classes, width=4, name=''):\n"
    "    return nn.Sequential(nn.Linear(*input_shape, width), nn.Linear(width, classes))\n"
)


def offer(overrides=None, kind="training"):
    return offer_of(for_sites(resolve([Layer.of(TABLE), Layer.of(overrides or {})]), 2, kind, None), "job", kind)


def decision(overrides=None, **settings):
    found = fedplat.preview(write_site("a", **settings), TABLE, overrides=overrides)
    return found["rule"] or found["verdict"]


@pytest.mark.parametrize(
    ("overrides", "settings", "rule"),
    [
        ({}, {}, "accepted"),
        ({}, {"policy": {"approve": True}}, "policy.approve"),
        ({}, {"limits": {"hours": []}}, "limits.hours"),
        ({"deploy.data": "wards"}, {}, "data"),
        ({"data.label": "secret", "data.ignore": []}, {}, "data.clinics.columns"),
        ({"data.ignore": [], "data.categories": {"SECRET": [1]}}, {}, "data.clinics.columns"),
        ({"data.missing": ["71"]}, {}, "data.clinics.read.missing"),
        ({"data": {"kind": "text", "path": "clinics", "label": "none"}}, {}, "data.clinics.kind"),
        ({"task.metrics": ["auc"]}, {}, "policy.sends"),
        ({"task.metrics": ["auc"]}, {"policy": {"sends": ["updates", "statistics", "scores", "metrics"]}}, "accepted"),
        ({"strategy": "cluster-balanced"}, {}, "policy.sends"),
        ({}, {"policy": {"min_rows": 49}}, "policy.min_rows"),
        ({}, {"policy": {"privacy": {"epsilon": 9.0}}}, "policy.privacy"),
    ],
)
def test_a_refusal_names_its_rule(overrides, settings, rule):
    assert decision(overrides, **settings) == rule


def test_the_defaults_are_the_cautious_ones():
    policy = SiteFile().policy
    assert (policy.approve, SiteFile().data, SiteFile().installed, SiteFile().metrics) == (True, {}, [], None)
    assert not {"metrics", "label-counts"} & set(policy.sends)


def test_a_column_that_is_not_listed_is_not_even_named():
    shown = json.dumps(fedplat.preview(write_site("a"), TABLE, overrides={"data.ignore": []}))
    assert ('"ward"' in shown, "secret" in shown) == (True, False)
    assert not Path("a-state").exists()


def test_an_update_of_a_few_rows_does_not_leave():
    found = fedplat.preview(write_site("a"), TABLE, overrides={"train": {"batch_size": 1, "epochs": 0.1}})
    kinds = {message["kind"]: message for message in found["messages"]}
    assert ("update" in kinds, kinds["error"]["reason"].partition(":")[0]) == (False, "policy.min_group")


@pytest.mark.parametrize(("noise", "rule"), [(0.5, "policy.privacy.epsilon"), (4.0, "accepted")])
def test_a_site_does_its_own_accounting(noise, rule):
    private = {"data": {"kind": "digits", "clients": 2}, "privacy": {"noise": noise, "delta": 0.9}}
    assert decision(private, data={"digits": {"kind": "digits"}}, policy={"privacy": {"epsilon": 3.0}}) == rule


@pytest.mark.parametrize(
    "settings",
    [
        {"model": {"kind": "TRAP.py:Linear"}},
        {"model": "TRAP.py:Linear"},
        {"model.kind": "trap:Linear"},
        {"model": {"kind": "hf:sentence-transformers/all-MiniLM-L6-v2"}},
        {"model": {"kind": "hf:/etc"}},
        {"strategy": {"codec": {"kind": "TRAP.py:Linear"}}},
        {"strategy": {"codec.kind": "TRAP.py:Linear"}},
        {"strategy": {"planner": {"kind": "TRAP.py:Linear"}}},
        {"strategy": "TRAP.toml"},
        {"strategy": {"preset": "TRAP.toml"}},
        {"task": {"loss": "TRAP.py:Linear"}},
        {"task": {"metrics": ["f1", "TRAP.py:Linear"]}},
        {"task": {"metrics": [["TRAP.py:Linear"]]}},
        {"train": {"start_from": "TRAP.py", "only": ["1"]}},
        {"fleet": {"preset": "TRAP.toml"}},
        {"engine": {"threads": 99}},
        {"deploy": {"min_rows": 1}},
        {"data": {"kind": "TRAP.py:Linear"}},
        {"data": []},
        {"train": 3},
        *({"data": {"kind": "table", "label": "outcome", key: "TRAP.py"}} for key in ("path", "test_path", "sheet")),
        {"data": {"kind": "table", "label": "outcome", "augment": "TRAP.py:Linear"}},
        {"data": {"kind": "table", "label": "outcome", "partition": "TRAP.py:Linear"}},
        {"data": {"kind": "table", "label": "outcome", "header": False, "columns": ["outcome", "x", "age", "y"]}},
    ],
)
def test_an_offer_can_name_no_code_no_path_and_no_setting_of_the_sites(settings, monkeypatch):
    Path("trap.py").write_text(TRAP.format(str(Path("sprung").absolute())))
    Path("trap.toml").write_text('codec = "trap.py:Linear"\n')
    monkeypatch.syspath_prepend(Path().absolute())
    honest, named = offer(), json.loads(json.dumps(settings).replace("TRAP", str(Path("trap").absolute())))
    kept = {key: value for key, value in honest.settings.items() if not any(own.startswith(key) for own in named)}
    found = vet(honest.model_copy(update={"settings": kept | named}), SiteFile.read(write_site("a")))
    assert isinstance(found, Decision)
    assert (found.verdict, Path("sprung").exists(), str(Path().absolute()) in found.reason) == ("refused", False, False)


def test_code_is_taken_by_its_hash_and_with_harmless_arguments():
    Path("net.py").write_text("from site_layers import net\n")
    Path("site_layers.py").write_text(NET)
    file, own = write_site("a"), {"model": {"kind": "net.py:net", "width": 3, "name": "a.b-c"}}
    assert fedplat.preview(file, TABLE, overrides=own)["rule"] == "installed"
    assert fedplat.allow(file, "net.py:net") == fedplat.allow(file, "net.py:net")
    assert file.read_text().count("[[installed]]") == 1
    assert fedplat.preview(file, TABLE, overrides=own)["messages"][2]["tensors"]["0.weight"] == [3, 3]
    for name in ("/etc/passwd", "../a-key.toml", "..", "~", ["x", {"y": "a/b"}]):
        assert "could be a path" in fedplat.preview(file, TABLE, overrides=own | {"model.name": name})["reason"]
    listed = offer(own)
    Path("site_layers.py").write_text(NET + "# edited\n")
    assert vet(listed, SiteFile.read(file)).reason == "its copy of net.py:net is missing or has changed"


def test_first_weights_are_needed_only_where_some_are_never_sent():
    safetensors.torch.save_file({"1.weight": torch.ones(2, 3), "1.bias": torch.ones(2)}, "first.safetensors")
    start, file = {"train.start_from": "first.safetensors"}, write_site("a")
    assert fedplat.preview(file, TABLE, overrides=start)["verdict"] == "accepted"
    assert fedplat.preview(file, TABLE, overrides=start | {"train.only": ["1.bias"]})["rule"] == "installed"
    fedplat.allow(file, "first.safetensors")
    found = fedplat.preview(file, TABLE, overrides=start | {"train.only": ["1.bias"]})
    assert found["messages"][1]["header"]["signature"]["frozen"] == [6]


@pytest.mark.parametrize(
    ("kind", "asked"), [("statistics", messages.HELLO), ("evaluation", messages.TRAIN), ("evaluation", messages.SURVEY)]
)
def test_a_job_gets_only_the_messages_of_its_kind(kind, asked):
    with guarded(offer(kind=kind), 0, SiteFile.read(write_site("a")), Path("state")) as handler:
        assert "does not have" in handler.answer(Message(asked, Content()), 0.0, threading.Event()).reason


def test_two_jobs_cannot_hold_out_nearly_the_same_rows():
    for split in (Split(100, 0.2, 0, 0), Split(100, 0.0, 5, 1), Split(100, 0.2, 1, 0), Split(101, 0.21, 0, 0)):
        check_split(split, 10, Path(), keeps=True)
    for split in (Split(100, 0.21, 0, 0), Split(100, 0.01, 7, 0)):
        with pytest.raises(fedplat.InputError, match=r"policy\.min_group"):
            check_split(split, 10, Path(), keeps=True)


DAYS = ["Mon", "tuesday", "WED", "Thurs", "Fri", "Sat", "Sun"]


@given(st.integers(0, 6), st.integers(0, 6), st.integers(0, 23), st.integers(1, 23), st.sampled_from(["-", " \u2013 "]))
def test_hours_open_on_their_days_and_may_pass_midnight(first, more, start, length, dash):
    window = Window.parse(
        f"{DAYS[first]}{dash}{DAYS[(first + more) % 7]}  {start}:00{dash}{(start + length) % 24:02}:00"
    )
    monday = datetime.datetime(2024, 1, 1, 0, 30)
    found = {hour for hour in range(168) if window.holds(monday + datetime.timedelta(hours=hour))}
    assert found == {(24 * (first + day) + start + hour) % 168 for day in range(more + 1) for hour in range(length)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[policy]\nmin_rows = 'ten'", r"line 2: policy\.min_rows: found 'ten'"),
        ("approve = false", r"Did you mean 'policy\.approve'"),
        ("[policy]\nsends = ['weights']", "should be 'updates'"),
        ("[policy.privacy]\nbudget = 3", r"policy\.privacy\.epsilon: it is missing"),
        ("[limits]\nhours = '9-17'", "Write days, times or both"),
        ("[data.x]\npath = 'clinics/a.csv'", r"data\.x\.columns: list those that a job may use"),
        ("[data.x]\npath = 'clinics/a.csv'\ncolumns = 'age, ward'", "a list of the columns' names"),
        ("[data.x]\npath = 'b.csv'\ncolumns = 'all'", "there is no file or folder"),
        ("[data.x]\npath = 'clinics'", r"data\.x\.kind: it is missing"),
        (
            f"[data.x]\npath = 'clinics/a.csv'\ncolumns = {COLUMNS}\nread = {{ label = 'age' }}",
            r"read\.label: unknown key",
        ),
        ("hub = 'https://hub'", "hub: found"),
        ("device = 'gpu'", "device: found 'gpu'"),
        ("format = 2", "Upgrade fedplat"),
        ("", "Make it with `fedplat enrol`"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(text, message):
    write_site("a").write_text(text)
    with pytest.raises(fedplat.InputError, match=message):
        fedplat.site("a.toml")


SECURE = {"strategy.secure": True, "data.clients": 3}


@pytest.mark.parametrize(
    ("job", "site", "rule"),
    [
        ({}, {"policy": {"secure": True}}, "policy.secure"),
        (SECURE, {"roster": "none"}, "roster"),
        (SECURE, {"policy": {"min_sites": 4}}, "policy.min_sites"),
        (SECURE | {"strategy.planner": "amble"}, {"policy": {"secure": True}}, "policy.planned"),
        (SECURE | {"strategy.planner": "amble"}, {"policy": {"secure": True, "planned": True}}, None),
        (SECURE, {"policy": {"secure": True}}, None),
    ],
)
def test_a_site_sets_its_terms_for_secure_aggregation(job, site, rule):
    Path("roster").write_text("\n".join(map(fedplat.make_identity, "ijk")))
    found = fedplat.preview(write_site("a", **{"identity": "i", "roster": "roster"} | site), TABLE, overrides=job)
    assert (found["rule"] or None) == rule
    if rule is None:
        assert "stops at this site's keys" in found["note"]
        assert [one["payload_bytes"] for one in found["messages"] if one["kind"] == "update"] == [192]


def test_noise_that_the_sites_add_is_charged_for_the_sites_own_turns():
    Path("roster").write_text("\n".join(map(fedplat.make_identity, "ijk")))
    site = write_site("a", identity="i", roster="roster", policy={"privacy": {"epsilon": 3.0}})
    fedplat.inspect(TABLE, save="known.json")
    job = {"data.clients": 6, "clients_per_round": 3, "rounds": 4, "evaluate.holdout": 0, "privacy.noise": 3.0}
    found = fedplat.preview(site, TABLE, overrides=SECURE | job | {"data.preprocessing": "known.json"})
    assert "stops at this site's keys" in found["note"]
    assert found["epsilon"] == pytest.approx(composed_epsilon([(1.0, 3.0, 2)], 1e-5), rel=0.01)
