"""Secure aggregation between a real server and real clients, each in a thread."""

import json
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fedplat
from fedplat.core.errors import InputError, RunError
from fedplat.deployment.policy import JobRefused
from fedplat.flower.protocol import messages
from fedplat.runner.job import offered_job
from fedplat.secure.identities import read_roster, site_trust
from fedplat.secure.protocol.ledger import SumLedger
from tests.secure.test_runs import column, vector_of
from tests.threads import SMALL, deploy, site_of

FOUR = {"strategy.secure": True, "data.clients": 4}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def overhear(heard):
    """Keeps every answer of every site."""

    def alter(sites):
        for site in sites:

            def work(message, *more, real=site._work):
                kind, answer = message.kind, real(message, *more)
                heard.append((kind, json.loads(answer.header), bytes(answer.payload.data) if answer.payload else b""))
                return answer

            site._work = work

    return alter


@pytest.mark.parametrize("more", [{"evaluate.holdout": 0.2}, {"strategy.secure.rank": 2}])
def test_real_clients_give_the_simulators_model_and_bytes(more):
    heard = []
    real = deploy(FOUR | more, alter=overhear(heard))
    simulated = fedplat.simulate(SMALL, overrides=FOUR | more | {"engine.kind": "sequential"}, out="simulated")
    torch.testing.assert_close(vector_of(real), vector_of(simulated), rtol=0, atol=1e-6)
    for key in ("up_bytes", "train_loss", "loss", "accuracy"):
        assert column(real, key) == pytest.approx(column(simulated, key))
    assert {header["loss"] for kind, header, _ in heard if kind == messages.TRAIN} == {0}
    assert not any(header["scores"] or payload for kind, header, payload in heard if kind == messages.EVALUATE)


def test_tables_statistics_and_scores_come_as_sums():
    rng, files = np.random.default_rng(0), []
    for site in range(3):
        towns = rng.choice(["everywhere", f"only-at-{site}"], 80)
        frame = pd.DataFrame(
            {"age": rng.normal(40 + 10 * site, 5, 80), "town": towns, "ill": rng.choice(["y", "n"], 80)}
        )
        frame["lab"], frame["ward"] = (rng.normal(size=80), "only-at-ward") if site == 0 else (None, None)
        frame.to_csv(path := Path(f"site-{site}.csv"), index=False)
        files.append(path)
    table = {"data": {"kind": "table", "label": "ill", "clients": 3}, "evaluate.holdout": 0.25, "rounds": 1}
    heard = []
    plain = deploy(table | {"data.ignore": ["lab", "ward"]}, own=files)
    secure = deploy(table | {"strategy.secure": True}, own=files, alter=overhear(heard))
    expected, found = (json.loads((run.path / "preprocessing.json").read_text()) for run in (plain, secure))
    assert found["classes"] == expected["classes"]
    assert found["columns"][2] == expected["columns"][1]
    # One site alone has these, so any sum of them would be its own.
    assert [(own.get("scale"), own["categories"]) for own in found["columns"][1::2]] == [(None, [])] * 2
    assert found["columns"][0]["scale"] == pytest.approx(expected["columns"][0]["scale"])
    assert secure.rounds[0]["loss"] == pytest.approx(plain.rounds[0]["loss"], rel=1e-4)
    assert secure.rounds[0]["metrics"] == plain.rounds[0]["metrics"]
    assert not secure.client_scores()
    outlines = [json.loads(payload) for kind, _, payload in heard if kind == messages.SURVEY]
    assert {(own["rows"], *own["numbers"]["age"], *own["categories"]["town"]) for own in outlines} == {(0, 0, 0, 0)}
    assert not any(b"only-at" in payload for _, _, payload in heard)


@pytest.mark.parametrize(("exchange", "included"), [(1, 3), (2, 3), (3, 4)])
def test_a_site_that_loses_its_secrets_in_any_exchange_costs_no_round(exchange, included):
    def alter(sites):
        def follow_up(client, request, *more, real=sites[2]._follow_up):
            if (request.round, request.exchange) == (2, exchange):
                client.pipeline.stages[-1]._participants.clear()
            return real(client, request, *more)

        sites[2]._follow_up = follow_up

    assert column(deploy(FOUR, alter=alter), "aggregated") == [4, included, 4]


def test_a_site_that_is_not_in_the_roster_gets_no_sum():
    Path("short").write_text("\n".join(fedplat.make_identity(f"identity-{n}") for n in range(3)))

    def alter(sites):
        for site in sites[:3]:
            site._site.secrecy[1].roster.intersection_update(read_roster(Path("short")))

    run = deploy(FOUR | {"rounds": 1}, alter=alter)
    assert column(run, "void") == [1]
    assert sum("client 3's key is not in this client's roster" in task["cause"] for task in run.tasks()) == 3


def test_clients_add_the_noise_and_count_their_own_turns():
    run = deploy(FOUR | {"privacy": {"target_epsilon": 5.0, "keep_records": True}})
    assert column(run, "aggregated") == [4] * 3
    assert 4.9 < run.rounds[-1]["epsilon"] <= 5
    with pytest.raises(RunError, match="has been in 3 sums of this experiment, which is all that its privacy allows"):
        deploy(FOUR | {"privacy": {"target_epsilon": 5.0, "keep_records": True}})


def test_a_second_run_that_is_not_private_is_taken():
    assert [column(deploy(FOUR | {"rounds": 1}), "aggregated") for _ in range(2)] == [[4], [4]]


@pytest.mark.parametrize(
    ("servers", "said"),
    [
        ({"strategy.secure": False}, "strategy.secure.kind = 'masks' where the server has 'none'"),
        ({"strategy.secure.min_clients": 2}, "min_clients = 3 where the server has 2"),
        ({"strategy.planner": "amble"}, "planned = False where the server has True"),
        ({"privacy.noise": 1.0}, "privacy.noise = 'none' where the server has 1.0"),
    ],
)
def test_a_site_takes_no_job_with_other_terms_than_its_own(servers, said):
    with ExitStack() as stack:
        site, other = site_of(stack, 0, FOUR)._site, site_of(stack, 1, FOUR | servers)._site
        with pytest.raises(JobRefused, match=said):
            site.open(offered_job(other.experiment, True).model_copy(update={"classes": 10}))


def test_a_site_with_no_identity_is_told_how_to_get_one():
    with pytest.raises(InputError, match=r"deploy\.identity: .* `fedplat identity FILE`"):
        fedplat.join(SMALL, overrides=FOUR, number=0, server="127.0.0.1:9")


def test_an_identity_is_made_once_and_for_its_owner_alone():
    assert fedplat.make_identity("keys/north") == fedplat.make_identity("keys/north") != fedplat.make_identity("south")
    assert Path("keys/north").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("arrange", "said"),
    [
        (lambda lines: "\ufeff# Ours\r\n\r\n  " + "  \r\n".join(lines), None),
        (lambda lines: "\n".join(lines[1:]), "lacks this site's own line"),
        (lambda lines: "\n".join([lines[0]] * 2 + lines[1:2]), "lists 2 sites, and a secure sum needs 3"),
        (lambda lines: "".join(lines), "line 1: it should be one line"),
        (lambda lines: "\n".join([*lines, lines[0][:40]]), "line 5: it should be one line"),
    ],
)
def test_a_roster_is_read_as_people_save_it_or_refused(arrange, said):
    Path("roster").write_bytes(arrange([fedplat.make_identity(name) for name in "abcd"]).encode())
    if said is None:
        assert len(site_trust(Path("a"), Path("roster"), SumLedger(), 3).roster) == 3
    else:
        with pytest.raises(InputError, match=said):
            site_trust(Path("a"), Path("roster"), SumLedger(), 3)


@pytest.mark.slow
def test_launched_edges_each_sum_their_own_clients():
    tree = {"data.clients": 6, "strategy.clustering": {"kind": "edges", "clusters": 2, "rounds": 2}, "rounds": 2}
    settings = tree | {"strategy.secure": True, "evaluate.holdout": 0.2}
    real = fedplat.launch(SMALL, overrides=settings | {"deploy.edges": True}, out="real")
    simulated = fedplat.simulate(SMALL, overrides=settings | {"engine.kind": "sequential"}, out="simulated")
    torch.testing.assert_close(vector_of(real), vector_of(simulated), rtol=0, atol=1e-5)
    assert (column(real, "aggregated"), column(real, "void")) == ([12, 12], [0, 0])
    assert real.rounds[-1]["loss"] == pytest.approx(simulated.rounds[-1]["loss"], rel=1e-4)
