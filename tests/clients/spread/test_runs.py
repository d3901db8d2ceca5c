"""Whole runs on stand-ins for Ray's workers, against the same runs in one process."""

import itertools
import random
import shutil
import socket
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn

import fedplat
from fedplat.clients.engines.settings import EngineSettings
from fedplat.clients.spread import ray_links, worker
from fedplat.core.errors import InputError, RunError
from fedplat.core.weights import WHOLE
from fedplat.parts import Aggregator, Algorithm, Codec
from tests.end_to_end import recorded
from tests.fake_workers import FakeCluster
from tests.helpers import clients_of, weight_gap
from tests.zoo import Apply

BASE = {
    "rounds": 3,
    "clients_per_round": 4,
    "train": {"batch_size": 8},
    "evaluate": {"every": 0},
    "engine": {"device": "cpu", "kind": "sequential"},
    "output": {"report": False},
}
RAY = {"engine.ray": "local"}
TOPK = {"strategy.codec": {"kind": "topk", "density": 0.2}}
DATA = clients_of([6, 8, 7, 5, 8])


@pytest.fixture
def cluster(monkeypatch):
    return FakeCluster(monkeypatch)


@pytest.fixture
def run():
    numbers, module = itertools.count(), nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))

    def simulate(overrides, **arguments):
        arguments = {"out": f"run-{next(numbers)}", "model": module, "data": DATA, "test_data": DATA[0]} | arguments
        return fedplat.simulate(BASE, overrides=overrides, **arguments)

    return simulate


def assert_alike(found, expected):
    """The same tasks and clock, and the same weights within rounding."""
    assert [line["clock_s"] for line in found.rounds] == [line["clock_s"] for line in expected.rounds]
    for own, other in zip(found.tasks(), expected.tasks(), strict=True):
        for key, value in other.items():
            assert own[key] == (pytest.approx(value, rel=1e-3, abs=1e-6) if isinstance(value, float) else value), key
    assert weight_gap(found, expected) < 1e-5
    for client in {task["client"] for task in expected.tasks()} if expected.setup["personal"] else ():
        torch.testing.assert_close(found.state_dict(client=client), expected.state_dict(client=client))


def test_workers_get_one_parcel_of_the_model_a_round_and_return_only_sums(run, cluster):
    settings = {"engine.kind": "batched", "engine.kernels": "portable"}
    spread = run(settings | RAY)
    assert_alike(spread, run(settings))
    assert spread.setup["ray"] == {"workers": 2, "device": "cpu"}
    assert len({id(parcel) for _, parcel in cluster.calls_of("train")}) == 3
    assert [len(cluster.calls_of(method)) for method in ("open", "train", "weighted_sum", "deltas")] == [2, 6, 6, 0]
    assert [len(link.worker._jobs) for link in cluster.links] == [1, 1]
    assert sorted(cluster.closed) == [0, 1]


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({}, "norms"),
        ({"strategy": "fedbn", "strategy.objective": "scaffold"} | TOPK, "train"),
        ({"strategy": "fedbn"}, "weighted_sum"),
        ({"strategy": "fedbuff", "strategy.schedule.size": 3}, "deltas"),
    ],
)
def test_a_worker_that_dies_is_replaced_and_changes_nothing(run, cluster, caplog, settings, method):
    cluster.dies = lambda *call: call == (0, method, 2)
    assert_alike(run(settings | RAY), run(settings))
    assert caplog.text.count("A Ray worker was lost") == 1
    assert cluster.jobs(2)


def test_with_no_worker_left_the_driver_trains_and_stops_replacing_them(run, cluster, caplog):
    cluster.dies = lambda number, method, count: method == "train" and (number > 1 or count == 2)
    assert_alike(run(TOPK | RAY), run(TOPK))
    assert caplog.text.count("No Ray worker is left") == 1
    assert len(cluster.links) == 6


@pytest.mark.parametrize(("feedback_mb", "is_held"), [(1, True), (0, False)])
def test_a_state_goes_out_only_if_its_worker_does_not_hold_it(run, cluster, feedback_mb, is_held):
    # The server takes three of five replies, so the worker must also learn that an update was not used.
    settings = TOPK | {"clients_per_round": 3, "strategy.schedule.extra": 0.6, "engine.feedback_mb": feedback_mb}
    settings |= {"fleet.up_mbps": 1e-3}
    assert_alike(run(settings | RAY | {"engine.ray_workers": 1}), run(settings))
    assert {used for job in cluster.jobs() for used in job.outcomes.values()} == ({True, False} if is_held else set())
    assert any(job.states for job in cluster.jobs()) != is_held


def test_it_resumes_with_another_number_of_workers_or_with_none(run, cluster):
    run(TOPK | RAY | {"rounds": 1}, out="spread")
    shutil.copytree("spread", "alone")
    expected = run(TOPK)
    assert_alike(run(TOPK | RAY | {"engine.ray_workers": 3}, out="spread", resume=True), expected)
    assert_alike(run(TOPK, out="alone", resume=True), expected)
    assert len(cluster.links) == 5


def test_a_run_that_was_tuned_for_many_cores_resumes_on_workers_with_one_each(run, cluster):
    batched = {"engine.kind": "batched", "engine.kernels": "portable"}
    assert run(batched | {"rounds": 1, "engine.workers": 3}, out="run").setup["tuning"]["workers"] == 3
    run(batched | RAY | {"rounds": 2}, out="run", resume=True)
    assert [link.worker._runtime_of(WHOLE, 1.0).engine._tuning.workers for link in cluster.links] == [1, 1]


def test_a_slow_worker_gets_less_and_one_that_never_starts_gets_nothing(run, cluster):
    cluster.slowness, cluster.room = {1: 9}, 2
    spread = run(RAY | {"clients_per_round": 5, "rounds": 4, "engine.ray_workers": 3})
    assert (spread.setup["ray"]["workers"], cluster.waited_s) == (2, 15)
    assert [len(cluster.jobs(0)[turn].tasks) for turn in (0, -1)] == [2, 4]


def test_an_aggregator_may_keep_every_wave_and_an_update_that_is_not_finite_is_refused(run, cluster):
    class Afterwards(Aggregator):
        def combine(self, context, chunks):
            chunks = list(chunks)
            return sum(chunk.weighted_sum([0.2] * len(chunk.work)) for chunk in chunks)

    def loss(outputs, labels):
        return nn.functional.cross_entropy(outputs, labels) * (torch.nan if len(labels) == 7 else 1)

    settings = {"strategy.aggregator": Afterwards(), "task.loss": loss, "clients_per_round": 5, "rounds": 2}
    spread = run(settings | RAY | {"engine.memory_mb": 1e-6})
    assert_alike(spread, run(settings))
    assert [len(job.tasks) for job in cluster.jobs()] == [1] * 10
    assert {task["client"] for task in spread.tasks() if task["outcome"] == "refused"} == {2}


def test_a_loss_reads_each_clients_module_and_what_a_callback_changes(run, cluster):
    def simulate(settings):
        module, decay = nn.Linear(4, 3), [0.0]
        nn.init.ones_(module.weight), nn.init.zeros_(module.bias)

        def loss(outputs, labels):
            return nn.functional.cross_entropy(outputs, labels) + decay[0] * module.weight.square().sum()

        return run(settings | {"task.loss": loss}, model=module, on_round=lambda info: decay.insert(0, 1.0))

    assert_alike(simulate(RAY), simulate({}))


class Scaled(torch.utils.data.Dataset):
    def __init__(self, inputs, labels):
        self.inputs, self.labels, self.scale, self.read = inputs.numpy().copy(), labels.clone(), 1.0, {}

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        return self.inputs[row] * self.read.setdefault((row, self.scale), self.scale), self.labels[row]


class Counted(Scaled):
    def __getitem__(self, row):
        self.scale += 1e-9
        return super().__getitem__(row)


def test_a_callbacks_change_to_a_data_set_reaches_the_workers(run, cluster):
    def simulate(settings):
        def change(info):
            for own in data:
                own.scale += info.round == 1
                own.inputs *= -1 if info.round == 2 else 1
                own.labels.numpy()[:3] *= info.round != 3

        data = [Scaled(*pair) for pair in DATA]
        return run(settings | {"data.lazy": True, "rounds": 5}, data=data, on_round=change)

    assert_alike(simulate(RAY), simulate({}))
    assert len(cluster.calls_of("open", 0)) == 4


def loss_with(factor):
    """`factor` is given a dict that lasts, and the outputs."""
    kept = {}
    return {"task.loss": lambda outputs, labels: nn.functional.cross_entropy(outputs, labels) * factor(kept, outputs)}


def counting(kept, outputs):
    kept["steps"] = kept.get("steps", 0) + 1
    return 1


def recalling(kept, outputs):
    before, kept["last"] = kept.get("last", 1), outputs.detach().abs().mean()
    return before


def noting(kept, outputs):
    kept["now"] = outputs.detach().abs().mean()
    return kept["now"] * kept.setdefault(len(outputs), 1 / len(outputs))


def remembering_parts():
    calls, draw = [], random.Random(0).random

    class Logging(Codec):
        def encode(self, update, context):
            return calls.append(1) or update.tobytes()

        def decode(self, message, context):
            return np.frombuffer(message, np.float32)

    class Drifting(Algorithm):
        def offset(self, start):
            return start.vector * draw()

    return {
        "counter": loss_with(counting),
        "last batch": loss_with(recalling),
        "generator": {"data.augment": [lambda inputs, labels: (inputs + draw(), labels)]},
        "codec": {"strategy.codec": Logging()},
        "algorithm": {"strategy.objective": Drifting()},
        "data set": {"data.lazy": True},
    }


@pytest.mark.parametrize("name", remembering_parts())
def test_code_that_remembers_across_tasks_is_refused_before_the_run(run, cluster, name):
    data = [Counted(*pair) for pair in DATA] if name == "data set" else DATA
    with pytest.raises(InputError, match="remembers something from one task to the next"):
        run(RAY | remembering_parts()[name], data=data)
    assert not cluster.calls


def test_a_cache_a_scratch_variable_and_the_global_generators_are_no_obstacle(run, cluster):
    draw = random.random
    settings = loss_with(noting) | {"data.augment": [lambda inputs, labels: (inputs + draw(), labels)]}
    assert_alike(run(settings | RAY), run(settings))
    assert len(cluster.calls_of("open")) == 2


def test_a_loss_may_read_what_a_layer_has_just_kept_on_the_batched_engine(run, cluster):
    kept, module = {}, nn.Sequential(nn.Linear(4, 8), Apply(lambda x: kept.update(hidden=x) or x), nn.Linear(8, 3))

    def loss(outputs, labels):
        return nn.functional.cross_entropy(outputs, labels) + kept["hidden"].square().mean()

    settings = {"task.loss": loss, "engine.kind": "batched", "engine.kernels": "portable"}
    assert_alike(run(settings | RAY, model=module), run(settings, model=module))


@pytest.mark.parametrize(
    ("engine", "later", "words"),
    [("sequential", counting, "remembers something"), ("batched", lambda *_: torch.rand(()), "draws random numbers")],
)
def test_code_that_begins_to_remember_or_to_draw_stops_the_run(run, cluster, engine, later, words):
    rounds = []
    settings = loss_with(lambda *both: later(*both) if rounds else 1)
    with pytest.raises(RunError, match=words):
        run(RAY | settings | {"engine.kind": engine, "engine.kernels": "portable"}, on_round=lambda _: rounds.append(1))
    assert rounds == [1]


@pytest.mark.parametrize("noise", [torch.randn_like, lambda x: 1e-4 * random.random()], ids=["torch", "python"])
def test_draws_other_than_dropout_are_refused_unless_the_engine_is_sequential(run, cluster, noise):
    module = nn.Sequential(nn.Linear(4, 8), Apply(lambda x: x + 1e-4 * noise(x)), nn.Dropout(), nn.Linear(8, 3))
    batched = {"engine.kind": "auto", "engine.kernels": "portable", "rounds": 1}
    with pytest.raises(InputError, match=r"other than dropout's.*engine\.kind = 'sequential'"):
        run(RAY | batched, model=module)
    assert not cluster.calls
    assert_alike(run(RAY, model=module), run({}, model=module))
    del module[1]
    assert_alike(run(RAY | batched, model=module), run(batched, model=module))


def test_what_cannot_be_sent_or_differs_on_a_worker_is_refused_before_the_run(run, cluster, monkeypatch):
    lock, module = threading.Lock(), nn.Linear(4, 3)
    chosen = {id(module.weight)}

    def locking(outputs, labels):
        with lock:
            return nn.functional.cross_entropy(outputs, labels)

    def by_id(outputs, labels):
        return outputs.square().mean() + sum(p.abs().sum() for p in module.parameters() if id(p) in chosen)

    with pytest.raises(InputError, match=r"engine\.ray: .* cannot be sent to a worker: .*lock"):
        run(RAY | {"task.loss": locking})
    with pytest.raises(InputError, match=r"a trial step has a loss of .* on a worker"):
        run(RAY | {"task.loss": by_id}, model=module)
    monkeypatch.setattr(worker, "__version__", "0.0.1")
    with pytest.raises(InputError, match=r"a node has fedplat 0\.0\.1"):
        run(RAY)
    assert not cluster.jobs()


def test_a_cluster_where_no_worker_starts_is_refused(run, cluster):
    cluster.dies = lambda *call: True
    with pytest.raises(InputError, match=r"no worker could start \(it was killed\)"):
        run(RAY)
    cluster.room = 0
    with pytest.raises(InputError, match="no worker started within"):
        run(RAY)
    assert cluster.waited_s == 120


def test_an_error_in_the_users_code_on_a_worker_names_its_line(run, cluster):
    def loss(outputs, labels):
        return nn.functional.cross_entropy(outputs, labels) * (1 / (len(labels) - 5))

    with pytest.raises(RunError, match=r"a Ray worker raised ZeroDivisionError.*test_runs\.py, line"):
        run(RAY | {"task.loss": loss, "clients_per_round": 5})


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"engine.ray": "somewhere"}, "engine.ray: found 'somewhere', but it should be local, auto, HOST:PORT"),
        ({"engine.ray": "host:port"}, "HOST:PORT"),
        (RAY | {"baseline": "pooled"}, "a baseline trains in one process"),
        (RAY, r"engine.ray needs the package ray.*'\.\[ray\]'"),
    ],
)
def test_bad_settings_and_a_missing_ray_are_named(run, monkeypatch, settings, words):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=words):
        run(settings)


def test_an_address_where_nothing_listens_is_refused_at_once(run):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=r"engine\.ray: nothing answers at 127\.0\.0\.1"):
            run({"engine.ray": f"127.0.0.1:{unused.getsockname()[1]}"})


def test_the_number_of_workers_follows_the_nodes():
    def workers(nodes, most=100, **settings):
        return ray_links.workers_among(nodes, EngineSettings(**settings), most)

    assert workers([(5, 0), (3, 0)], threads=2) == (3, False)
    assert workers([(5, 0), (3, 0)], most=4) == (4, False)
    assert workers([(8, 2), (1, 4), (8, 0)]) == (3, True)
    assert workers([(8, 2)], device="cpu", ray_workers=5) == (5, False)
    for settings, words in [
        ({"threads": 3}, "no node has 3 CPUs"),
        ({"ray_workers": 5}, "room for 4"),
        ({"device": "cuda"}, "has no GPU"),
    ]:
        with pytest.raises(InputError, match=words):
            workers([(2, 0), (2, 0)], **settings)


def _recorded_cases():
    quick = ("fedrolex", "pufferfish")
    for name, case in recorded.CASES.items():
        if not case.keys() & {"baseline", "dry_run"}:
            yield pytest.param(case, id=name, marks=() if name in quick else pytest.mark.slow)


@pytest.mark.parametrize("case", list(_recorded_cases()))
def test_every_recipe_gives_its_own_result_though_workers_die(cluster, case):
    cluster.dies = lambda *call: call in ((0, "train", 3), (1, "weighted_sum", 4), (1, "deltas", 4))
    case = case | {"engine.kind": "sequential"}
    spread = fedplat.simulate(recorded.BASE, overrides=case | RAY, out="spread")
    assert_alike(spread, fedplat.simulate(recorded.BASE, overrides=case, out="alone"))
    assert cluster.jobs()


def test_secure_sums_are_the_same_on_workers(run, cluster):
    settings = {"strategy": "secure-compressed", "strategy.secure": {"rank": 1, "bits": 24}}
    assert_alike(found := run(settings | RAY), run(settings))
    assert all(line["aggregated"] for line in found.rounds)
