from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import fedplat
from fedplat.cli.main import app
from fedplat.config import presets
from fedplat.config.load import Layer, resolve
from fedplat.deployment.address import Address
from fedplat.deployment.keys import Keys
from fedplat.deployment.offers import MOST_OFFERS, Decision
from fedplat.runner.job import offered_job, policy_of
from fedplat.services.hub.folder import HubFolder, JobState
from fedplat.services.hub.live_job import LiveJob
from fedplat.services.hub.readiness import Next, Standing, readiness
from fedplat.services.hub.sessions import Session
from fedplat.services.hub.submission import for_sites, offer_of
from fedplat.services.site.offered import experiment_of
from fedplat.services.site.settings import DataSet, SiteFile
from tests.federation import TABLE


@pytest.fixture
def hub():
    folder = HubFolder.create(Path("hub"))
    Keys.create(folder.keys, Address.parse("9460", ""))
    folder.invite(["site-10", "site-9"])
    return folder


def test_a_job_has_its_own_copy_of_its_code_and_names_no_path(hub):
    Path("net.py").write_text("from layers import Net\n")
    Path("layers.py").write_text("from torch.nn import Linear as Net\n")
    Path("test.csv").write_text("age,outcome\n")
    job = hub.job(fedplat.submit(TABLE, hub="hub", overrides={"model": "net.py:Net"}, test_data="test.csv"))
    Path("layers.py").write_text("edited")
    stored = resolve([Layer.of(Path("hub").rename("moved") / "jobs/1/experiment.toml")])
    assert Path(stored.model.kind).with_name("layers.py").read_text().startswith("from torch")
    assert (Path(stored.data.test_path).is_relative_to(Path("moved").absolute()), stored.data.path) == (True, None)
    assert (job.sites, list(job.offer.installed.values())) == (["site-9", "site-10"], ["net.py:Net"])
    assert "/" not in job.offer.model_dump_json()
    assert fedplat.jobs("moved")[0]["note"] == "the hub is not running"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hub": "elsewhere"}, "is not a hub's folder"),
        ({"sites": "site-9,site-11"}, "has no site 'site-11'"),
        ({"sites": ["site-9", "site-9"]}, "listed twice"),
        ({"overrides": {"deploy.min_clients": 3}}, "the job has 2 sites"),
        ({"overrides": {"baseline": "pooled"}}, "Use `fedplat simulate`"),
        ({"overrides": {"model": "none.py:Net"}}, "there is no file"),
        ({"overrides": {"data": {"kind": "own"}}}, "say what the sites call the data set"),
        ({"overrides": {"data": {"kind": "images", "path": "scans"}}}, "Give it --test-data"),
        ({"overrides": {"data": {"kind": "digits"}}, "statistics": True}, "statistics are of tables"),
        ({"test_data": "none.csv"}, "there is no file or folder"),
        ({"evaluate": "runs/1"}, "takes the place of an experiment file"),
    ],
)
def test_a_bad_job_is_refused_and_leaves_nothing(hub, options, message):
    with pytest.raises(fedplat.InputError, match=message):
        fedplat.submit(TABLE, **{"hub": "hub"} | options)
    assert list(hub.path.glob("jobs/*")) == []


@pytest.mark.parametrize("recipe", presets.RECIPES.names())
def test_a_site_makes_of_an_offer_the_job_that_the_hub_sends(recipe):
    experiment = for_sites(resolve([Layer.of({"strategy": recipe})]), 4, "training", None)
    site = SiteFile(data={"digits": DataSet(kind="digits")}, identity="identity", roster="roster")
    own = experiment_of(offer_of(experiment, "", "training"), site)
    assert policy_of(own, has_partition=True).own == offered_job(experiment, has_partitions=True)


def test_a_job_waits_for_a_site_that_has_all_the_offers_that_it_can_take(hub):
    job = LiveJob(hub.job(fedplat.submit(TABLE, hub="hub", sites="site-9")), JobState())
    full = Session(None, "site-9", dict.fromkeys(map(str, range(MOST_OFFERS)), Decision(verdict="accepted")))
    found = readiness(job.standing({"site-9": full}, ["site-9"]), {}, None, True, False)
    assert found == (Next.WAIT, "waiting for site-9 (it has 32 earlier jobs that have yet to end)")


def test_a_site_that_is_revoked_by_its_number_is_told_back_by_its_name(hub):
    assert CliRunner().invoke(app, ["revoke", "hub", "1"]).output.endswith("fedplat invite hub site-9\n")


STANDS = st.lists(st.sampled_from(Standing._fields), min_size=1, max_size=5)


@given(STANDS, st.sets(st.integers(0, 4)), st.none() | st.integers(1, 5), st.booleans(), st.booleans())
def test_a_job_starts_only_on_free_sites_and_fails_only_for_refusals(stands, busy, least, has_waited, has_started):
    decision = Decision.against("waiting", "rule", "why")
    sites = Standing(*({str(n): decision for n, own in enumerate(stands) if own == key} for key in Standing._fields))
    found = readiness(sites, dict.fromkeys(map(str, busy), 1), least, has_waited, has_started).next
    assert (found is Next.FAIL) == (len(stands) - len(sites.refused) < (least or 1))
    is_free = all(str(n) in sites.refused for n in busy if n < len(stands))
    if found is Next.START:
        assert is_free
        assert len(sites.accepted) >= (least or 1)
        assert least or has_started or not sites.waiting
    elif found is not Next.FAIL and is_free:
        assert sites.waiting or sites.away or sites.deciding
