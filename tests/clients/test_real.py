"""A real client's rule: budgets, memory and pacing. The clock here is a fake, so nothing sleeps."""

import threading

import pytest
import torch
from torch import nn

from fedplat.clients import real, timer
from fedplat.clients.devices import UNLIMITED_BATCH, Conditions
from fedplat.clients.engines.sequential import SequentialEngine
from fedplat.clients.real import Emulation, RealClient
from fedplat.clients.reporting import Reporter
from fedplat.clients.state.site_file import StateFile
from fedplat.compression import dense
from fedplat.compression.wire_codec import Dense
from fedplat.core.errors import InputError, RunError, Withdrawn
from fedplat.core.messages import Plan, Task
from fedplat.core.work import StepCost
from fedplat.pipeline.base import Pipeline
from tests.helpers import clients_of, local_training

CPU = torch.device("cpu")


class Clock:
    """Stands in for the time module, and for the event that a client sleeps on."""

    now = 0.0
    withdrawn_at = float("inf")

    def monotonic(self):
        return self.now

    def wait(self, seconds):
        self.now = min(self.now + seconds, max(self.withdrawn_at, self.now))
        return self.now >= self.withdrawn_at


@pytest.fixture
def clock(monkeypatch):
    fake = Clock()
    monkeypatch.setattr(real, "time", fake)
    monkeypatch.setattr(timer, "time", fake)
    return fake


def client_of(local, file, emulation):
    return RealClient(0, local, Pipeline(), Reporter(local, None, 0), file, Dense(), 1000, emulation)


def client_with(tmp_path, on_batch=lambda size: None, emulation=None, identity="a"):
    class Net(nn.Linear):
        def forward(self, inputs):
            if armed:
                on_batch(len(inputs))
            return super().forward(inputs)

    armed = False
    local, _ = local_training(Net(4, 3), clients_of([50]))
    armed = True
    return client_of(local, StateFile(tmp_path, identity, CPU), emulation)


def perform(one, clock, **plan):
    task = Task(1, 0, 0, Plan(**{"batch_size": 20, "steps": 30, "lr": 0.1} | plan), 1000)
    return task, one.train(task, one.first, (0, 0), 1e4, 0.0, clock)


def test_it_stops_at_its_budget(tmp_path, clock):
    one = client_with(tmp_path, lambda size: clock.wait(1.0))
    clock.now = 2.0
    _, done = perform(one, clock, budget_s=10.5, upload_factor=0.5, probe_batch=5)
    work = done.work
    assert (done.download_s, done.probe_s, work.steps, done.compute_s) == (2, 1, 6, 6)
    (expected,) = SequentialEngine(one.local).train([work], one.first)
    assert torch.equal(dense.decode(done.upload.payload, one.first).vector, expected.deltas()[0])
    assert perform(one, clock, budget_s=0.0)[1].work.steps == 1


@pytest.mark.parametrize("budget_s", [None, 0.1, 2.0, 3.33])
@pytest.mark.parametrize("max_batch", [UNLIMITED_BATCH, 7])
def test_an_emulated_device_takes_what_the_simulator_charges(tmp_path, clock, budget_s, max_batch):
    device = Conditions(StepCost(0.03, 0.007), 1e-4, 3e-4, 0.05, None)
    one = client_with(tmp_path, emulation=Emulation("phone", lambda round: device, max_batch, 0.0))
    task, done = perform(one, clock, budget_s=budget_s, probe_batch=5)
    work, charged = done.work, device.play(task, 50, max_batch, len(done.upload.payload))
    found = (work.batch_size, work.steps, done.download_s, done.probe_s, done.compute_s, clock.now)
    assert found == pytest.approx((*charged[:5], charged.busy_s))


def test_a_withdrawn_task_ends_after_the_step_in_hand(tmp_path, clock):
    sizes = []
    one = client_with(tmp_path, lambda size: (sizes.append(size), setattr(clock, "now", clock.now + 1)))
    clock.withdrawn_at = 2.5
    with pytest.raises(Withdrawn):
        perform(one, clock)
    assert len(sizes) == 3


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA"), MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
def test_a_batch_that_does_not_fit_is_halved_and_the_limit_outlasts_a_restart(tmp_path, clock, error):
    sizes = []

    def allocate(size):
        sizes.append(size)
        if size > 6:
            raise error

    work = perform(client_with(tmp_path, allocate), clock, steps=3)[1].work
    assert sizes == [20, 10, *[5] * 10]
    assert (work.batch_size, work.seen) == (5, 50)
    assert client_with(tmp_path).max_batch == 5
    assert client_with(tmp_path, identity="another model").max_batch == UNLIMITED_BATCH


def test_halving_ends_at_one_sample(tmp_path, clock):
    with pytest.raises(RunError, match="even one sample does not fit"):
        perform(client_with(tmp_path, lambda size: torch.empty(2**50)), clock)


def test_damaged_state_is_named(tmp_path):
    (tmp_path / "state.safetensors").write_bytes(b"junk")
    with pytest.raises(InputError, match=r"state\.safetensors is damaged or is no client's state"):
        client_with(tmp_path)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_batch_that_does_not_fit_on_cuda_is_halved(tmp_path):
    eighth = torch.cuda.get_device_properties(0).total_memory // 8

    class Greedy(nn.Linear):
        def forward(self, inputs):
            if inputs.is_cuda:
                torch.empty(len(inputs) * eighth, dtype=torch.uint8, device="cuda")
            return super().forward(inputs)

    local, _ = local_training(Greedy(4, 3), clients_of([50]), device="cuda")
    one = client_of(local, StateFile(tmp_path, "a", local.device), None)
    work = perform(one, threading.Event(), steps=3)[1].work
    torch.cuda.empty_cache()
    assert (work.batch_size, work.seen) == (5, 50)
