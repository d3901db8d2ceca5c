"""Personal models on real clients: nothing local is sent, and each site ends with its own model."""

from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import fedplat
from fedplat.compression import dense
from fedplat.config.load import Layer, resolve
from fedplat.core.errors import JobRefused
from fedplat.core.weights import Layout
from fedplat.deployment.signature import signature_of
from fedplat.runner.job import offered_job, policy_of
from fedplat.runner.prepare import prepare
from tests.clients.personal.test_recipes import CLIENTS, settings_of
from tests.flower.test_edges import TREE, deploy_tree
from tests.helpers import fitting
from tests.personal_loop import assert_as_plain_loop, normed
from tests.threads import deploy, site_of

OWN = CLIENTS[:3]


def site_models(count):
    return [fedplat.load_run(f"state-{client}/own-model").state_dict() for client in range(count)]


@pytest.mark.parametrize(
    ("recipe", "local"),
    [
        ("fedbn", ["norm"]),
        ("fedper", ["head"]),
        ("fedrep", ["head"]),
        ("ditto", []),
        ("feddyn", ["head"]),
        ("finetune", ["head"]),
    ],
)
def test_real_clients_follow_the_plain_loop_and_send_nothing_local(recipe, local):
    module, payloads, secrets = normed(), [], []
    settings = settings_of(recipe, **{"data.clients": 3, "deploy.min_rows": 1, "train.local": local})

    def overhear(sites):
        for site in sites:

            def answer(message, *rest, site=site, honest=site.answer):
                payloads.append(message.content.payload.data)
                reply = honest(message, *rest)
                payloads.append(reply.payload.data)
                for job in site._site._open.values():
                    secrets.extend(v for k, v in (job.clients["whole"].store.pending() or {}).items() if "own" in k)
                return reply

            site.answer = answer

    run = deploy(settings, own=OWN, model=module, alter=overhear, test_data=OWN[0])
    assert_as_plain_loop(run, recipe, module, OWN, local, site_models(3))
    # A message has room for the shared layers alone, and no value of a client's own is anywhere in one.
    shared = Layout.of(module, run.setup["local"]).read(module)
    assert {len(payload) for payload in payloads} == {0, dense.length(shared)}
    floats = torch.cat([secret.flatten() for secret in secrets if secret.is_floating_point()]).numpy()
    assert not any(value.tobytes() in payload for value in floats for payload in payloads)
    with pytest.raises(fedplat.InputError, match="stays at its site"):
        run.state_dict(client=0)
    assert fedplat.evaluate("state-1/own-model", OWN[1], model=module)["samples"] == len(OWN[1][1])
    assert Path("state-1/own-model").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("own", [{"strategy": "fedbn"}, {"train.local": ["norm"]}])
def test_a_site_refuses_a_server_that_would_have_its_local_layers_sent(own):
    site, server = (resolve([Layer.of(settings)]) for settings in (own, {}))
    with pytest.raises(JobRefused, match=r"\.local = "):
        policy_of(site, has_partition=False).check(offered_job(server))


def test_what_a_site_says_of_its_model_does_not_depend_on_its_local_layers():
    experiment = resolve([Layer.of({"strategy": "fedper", "model.hidden": [4]})])
    one, other = (prepare(experiment.model_copy(update={"seed": seed})).local for seed in (0, 1))
    assert signature_of(one) == signature_of(other)


def test_scores_and_models_behind_edges_are_the_simulators_across_restarts(simulate):
    settings = {"strategy": "ditto", "train.local": ["@last"], "strategy.codec": "topk"} | fitting("fedper")

    def restarting(sites):
        honest = sites[1].answer

        def answer(message, *rest):
            if message.kind != "evaluate":
                return honest(message, *rest)
            with ExitStack() as stack:
                return site_of(stack, 1, TREE | settings).answer(message, *rest)

        sites[1].answer = answer

    deploy_tree(settings | {"rounds": 1})
    run = deploy_tree(settings | {"rounds": 2}, resume=True, alter=restarting)
    simulated = simulate(TREE | settings | {"rounds": 2, "engine.kind": "sequential"})
    assert [line["loss"] for line in run.rounds] == [line["loss"] for line in simulated.rounds]
    torch.testing.assert_close(site_models(4), [simulated.state_dict(client=n) for n in range(4)], rtol=0, atol=0)
