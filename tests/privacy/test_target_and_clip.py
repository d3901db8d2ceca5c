"""For each client: the noise that follows from a target, and a bound that adapts."""

import math
from types import SimpleNamespace

import dp_accounting
import numpy as np
import pytest
import torch

import fedplat
from fedplat.config.load import Layer, resolve
from fedplat.core.errors import JobRefused
from fedplat.core.updates import DenseDeltas, Updates
from fedplat.core.weights import Weights
from fedplat.core.work import Work
from fedplat.runner.job import offered_job, policy_of
from fedplat.server.checkpoint import Checkpoint
from fedplat.services.hub.submission import for_sites, offer_of
from fedplat.strategies.accounting import least_noise
from fedplat.strategies.privacy import ClipAndNoise, Privacy
from tests.helpers import assert_same_run, whole_and_resumed

TARGET = {"privacy.target_epsilon": 3.0, "clients_per_round": 12, "rounds": 3}


def spent(noise, rounds):
    return dp_accounting.rdp.RdpAccountant().compose(dp_accounting.GaussianDpEvent(noise), rounds).get_epsilon(1e-5)


def test_the_least_noise_has_four_digits():
    found = [least_noise(lambda noise: 1 / noise, target) for target in (3, 7e-5, 1e9, 1e-6, 9e-7)]
    assert found == [0.3334, 14290, 1e-3, 1e6, None]


def test_a_run_keeps_the_noise_of_its_target_and_does_not_overspend(simulate):
    run = simulate(TARGET, out="run")
    noise = run.experiment["privacy"]["noise"]
    assert spent(noise - 0.001, 3) > 3 >= run.summary["epsilon"] == pytest.approx(spent(noise, 3))
    with pytest.raises(fedplat.InputError, match="target_epsilon: 4 rounds would spend"):
        simulate(TARGET | {"rounds": 4}, out="run", resume=True)
    longer = simulate(TARGET | {"rounds": 4, "privacy.target_epsilon": 9.0}, out="run", resume=True)
    assert longer.summary["epsilon"] == pytest.approx(spent(noise, 4))
    with pytest.raises(fedplat.InputError, match="no noise keeps 3 rounds"):
        simulate(TARGET | {"privacy.target_epsilon": 1e-9, "privacy.delta": 1e-20})


def test_a_site_takes_its_target_as_the_most_and_a_hubs_job_has_the_noise():
    def experiment(**privacy):
        return resolve([Layer.of({"data.clients": 4, "rounds": 3, "privacy": privacy})])

    policy = policy_of(experiment(target_epsilon=3.0), has_partition=False)
    policy.check(job := offered_job(experiment(target_epsilon=3.0)))
    with pytest.raises(JobRefused, match="its epsilon is"):
        policy.check(offered_job(experiment(noise=job.privacy.noise - 0.01)))
    offer = offer_of(for_sites(experiment(target_epsilon=3.0), 2, "training", None), "job", "training")
    assert offer.settings["privacy"]["noise"] == job.privacy.noise


def rounds_of(privacy, deltas, rounds):
    """Each round's bound and noise."""
    stage, state = ClipAndNoise(privacy, len(deltas)), {"key": bytes(32)}
    work = [Work(1, client, 1, 1, 1, 0.1) for client in range(len(deltas))]
    for round in range(1, rounds + 1):
        receiver = stage.receiver(SimpleNamespace(round=round, state=state), Weights(deltas[0], {}, 0))
        list(receiver.updates([Updates(work, torch.zeros(len(work)), {}, DenseDeltas(deltas))]))
        noise = receiver.finish(None)
        yield receiver.measures()["clip"], noise


@pytest.mark.parametrize(("first", "quantile"), [(0.01, 0.5), (1e3, 0.2), (1.0, 0.8)])
def test_the_bound_finds_the_quantile(first, quantile):
    deltas = torch.arange(1.0, 51)[:, None]
    clips = [clip for clip, _ in rounds_of(Privacy(noise=0.5, clip=first, clip_quantile=quantile), deltas, 150)]
    assert (clips[0], np.mean(clips[-30:])) == (first, pytest.approx(50 * quantile, abs=1.5))


def test_the_count_and_the_updates_share_one_mechanism():
    privacy, deltas = Privacy(noise=2.0, clip_quantile=0.5), torch.zeros(40, 200)
    deltas[20:] = 1e9
    clips, noises = zip(*rounds_of(privacy, deltas, 300), strict=True)
    of_sum = float(torch.stack([40 * noise / clip for clip, noise in zip(clips, noises, strict=True)]).std())
    of_count = float(np.std(np.diff(np.log(clips)) / 0.2 * 2 * 40))
    share = privacy.count_share
    assert of_sum == pytest.approx(2 / math.sqrt(1 - share), rel=0.01)
    assert of_count == pytest.approx(2 / math.sqrt(share), rel=0.12)
    assert (Privacy(noise=2.0).count_share, Privacy(noise=2.0).next_clip(3.0, 1.0)) == (0, 3)
    assert privacy.next_clip(1.0, 1e9) == pytest.approx(math.exp(-0.2))


def test_the_bound_outlasts_a_resume_and_an_extension(simulate):
    settings = {"privacy": {"noise": 0.01, "clip": 100.0, "clip_quantile": 0.5}, "clients_per_round": 12, "rounds": 3}
    whole, _, resumed = whole_and_resumed(simulate, settings, 2)
    assert_same_run(resumed, whole)
    assert list(Checkpoint.load(whole.path / "checkpoint.safetensors", torch.device("cpu")).parts["privacy"]) == [
        "clip"
    ]
    longer = simulate(settings | {"rounds": 5}, out="whole", resume=True)
    assert [line["clip"] for line in longer.rounds] == pytest.approx([100 * math.exp(-n / 10) for n in range(5)], 0.01)
