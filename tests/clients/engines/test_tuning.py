"""What the engine chooses for a machine: chunks, threads and precision."""

import logging
import random

import pytest
import torch

from fedplat.clients.engines import autotune, select
from fedplat.clients.engines.base import draw_batches
from fedplat.clients.engines.batched import native
from fedplat.clients.engines.batched.engine import BatchedEngine
from fedplat.clients.engines.batched.function_mode import suited_to_vmap
from fedplat.clients.engines.batched.padding import Padding
from fedplat.clients.engines.batched.scoring import with_native_kernels
from fedplat.clients.engines.batched.trainer import Trainer
from fedplat.clients.engines.batched.tuning import Tuning
from fedplat.clients.engines.sequential import SequentialEngine
from fedplat.clients.engines.settings import EngineSettings
from tests import zoo
from tests.engines import OPTIMIZERS, RAGGED, RULES, assert_engines_agree, work_of
from tests.helpers import assert_same_run, by_client, clients_of, local_training, weight_gap, whole_and_resumed

SIZES = [plan[0] for plan in RAGGED]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


@pytest.fixture
def measured(monkeypatch, tmp_path):
    """Every round is worth measuring. An engine is quick if the list's last function says so."""
    native.kernels()
    monkeypatch.setenv("FEDPLAT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(select, "_LARGE_ROUND_FLOPS", 0)
    is_quick, clock_s = [], [0.0]

    def timed(train):
        def timed_train(self, work, *arguments):
            clock_s[0] += sum(one.seen for one in work) * (1e-6 if is_quick[-1](self) else 1e-5)
            return train(self, work, *arguments)

        return timed_train

    for kind in (BatchedEngine, SequentialEngine):
        monkeypatch.setattr(kind, "train", timed(kind.train))
    monkeypatch.setattr(autotune, "time", type("Clock", (), {"perf_counter": lambda: clock_s[0]}))
    return is_quick


def having(**fields):
    return lambda engine: all(getattr(getattr(engine, "_tuning", None), name, None) == fields[name] for name in fields)


def choice_for(module, data=zoo.IMAGE, **settings):
    return select.choose(EngineSettings(**settings), *local_training(module, clients_of(SIZES, **data)), 6)


def test_the_quickest_is_chosen_and_kept_for_the_next_run(measured, tmp_path):
    measured.append(having(layout="channels-first"))
    assert choice_for(zoo.Tutorial()).tuning["layout"] == "channels-first"
    measured.append(having(layout="channels-last"))
    assert choice_for(zoo.Tutorial()).tuning["layout"] == "channels-first"
    (entry,) = tmp_path.glob("cache/tuning/*.json")
    entry.write_text("[{")
    assert choice_for(zoo.Tutorial()).tuning["layout"] == "channels-last"


def test_a_machine_whose_load_falls_does_not_make_a_slower_candidate_win():
    load = iter(2 * 0.9**turn for turn in range(99))
    assert not autotune._wins(lambda: 1.1 * next(load), lambda: next(load))
    assert autotune._wins(lambda: 0.8 * next(load), lambda: next(load))


def test_what_is_named_is_not_tuned(measured):
    measured.append(having(chunk_mb=430))
    assert choice_for(zoo.Tutorial()).tuning["chunk_mb"] == 430
    for settings, chunk_mb in (({"chunk_mb": 48}, 48), ({"tune": False}, 144), ({"memory_mb": 60}, 60)):
        assert choice_for(zoo.Tutorial(), **settings).tuning["chunk_mb"] == chunk_mb


def test_auto_takes_the_sequential_engine_where_that_is_quicker_or_memory_is_short(measured):
    measured.append(lambda engine: isinstance(engine, SequentialEngine))
    assert "quicker" in choice_for(zoo.Tutorial()).fallback
    assert "engine.memory_mb" in choice_for(zoo.Tutorial(), memory_mb=1e-3).fallback
    assert choice_for(zoo.Tutorial(), kind="batched").engine == "batched"


def test_auto_does_not_try_a_model_whose_steps_are_large(monkeypatch):
    monkeypatch.setattr(select, "_LARGE_STEP_FLOPS", 1e4)
    assert "steps are so large" in choice_for(zoo.Tutorial()).fallback
    assert choice_for(zoo.around(), zoo.VECTOR).engine == "batched"


def test_a_resume_keeps_the_choices_though_the_machine_would_now_choose_others(simulate, measured, monkeypatch):
    measured.append(having(chunk_mb=16))
    whole, first = simulate({"rounds": 4}), simulate({"rounds": 2})
    monkeypatch.setenv("FEDPLAT_CACHE", "elsewhere")
    measured.append(having(chunk_mb=140))
    resumed = simulate({"rounds": 4}, out=first.path, resume=True)
    assert (resumed.setup["tuning"]["chunk_mb"], simulate().setup["tuning"]["chunk_mb"]) == (16, 140)
    assert_same_run(resumed, whole)


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("name", ["tutorial", "residual-batchnorm", "counting", "attention", "lstm"])
def test_each_thread_takes_its_own_chunks(name):
    build, data = zoo.BATCHABLE[name]
    *_, (joined,) = assert_engines_agree(build(), RAGGED, data, tunings=[Tuning("native", workers=2)], **RULES["all"])
    assert len(joined._deltas.chunks) > 1


def test_threads_repeat_and_resume_bit_for_bit(simulate):
    settings = {"rounds": 4, "strategy": "amble", "fleet": "lognormal", "train.momentum": 0.5}
    whole, _, resumed = whole_and_resumed(simulate, settings | {"engine.workers": 3, "engine.threads": 2}, 2)
    assert resumed.setup["tuning"]["workers"] == 3
    assert_same_run(resumed, whole)
    assert weight_gap(whole, simulate(settings | {"engine.kind": "sequential"})) < 1e-5


@pytest.mark.parametrize(
    ("layer", "workers"),
    [
        (torch.nn.Dropout(), 2),
        (zoo.Apply(lambda x: x + torch.randn_like(x)), 1),
        (zoo.Apply(lambda x: x * (1 + 0 * random.random())), 1),
    ],
)
def test_a_module_that_draws_from_a_global_generator_stays_on_one_thread(layer, workers):
    assert choice_for(zoo.around(layer), zoo.VECTOR, workers=2).tuning["workers"] == workers


def test_no_timing_takes_a_module_with_dropout_to_the_other_engine(measured):
    measured.append(lambda engine: isinstance(engine, SequentialEngine))
    assert choice_for(zoo.around(torch.nn.Dropout()), zoo.VECTOR).engine == "batched"


@pytest.mark.parametrize("device", DEVICES)
def test_chunks_shrink_when_memory_runs_out(device, monkeypatch, caplog):
    sizes, train = [], Trainer.train

    def greedy(self, chunk, *arguments):
        sizes.append(len(chunk))
        torch.empty(2**50 if len(chunk) > 2 else 0, dtype=torch.uint8, device=device)
        return train(self, chunk, *arguments)

    monkeypatch.setattr(Trainer, "train", greedy)
    with caplog.at_level(logging.WARNING):
        assert_engines_agree(zoo.around(), [(8, 4, 3, 0.1)] * 8, zoo.VECTOR, tunings=[Tuning()], device=device)
    assert sizes == [8, 4, 2, 2, 4, 2, 2]
    assert "at most 2 clients" in caplog.text


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["tutorial", "wide", "reused", "residual-batchnorm", "lstm", "tied-text"])
def test_mixed_precision_is_near_float32(name, device):
    build, data = zoo.BATCHABLE[name]
    local, cost = local_training(module := build(), clients_of(SIZES, **data), device=device)
    weights = local.layout.first(module, local.device)
    mixed, exact = (
        by_client(BatchedEngine(local, cost, Tuning(precision=precision)).train(work_of(RAGGED), weights))
        for precision in ("mixed", "float32")
    )
    mixed, exact = (torch.stack([found[client][0] for client in range(6)]) for found in (mixed, exact))
    assert 0 < (mixed - exact).norm() < 0.15 * exact.norm()
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        *((name, "all") for name in ("tutorial", "wide", "reused", "residual-batchnorm", "lstm", "tied-text")),
        *(("attention", "adamw"), ("dropping-transformer", "adam"), ("dropping-images", "plain")),
    ],
)
def test_a_chunk_trains_on_its_device_and_never_waits_for_it(name, rule):
    """The meta device has no values, so reading one raises, as does meeting a tensor that was left on the CPU."""
    build, data = (zoo.BATCHABLE | zoo.DROPPING)[name]
    local, _ = local_training(module := build(), clients_of(SIZES, **data), device="meta", **OPTIMIZERS[rule])
    work = sorted(work_of(RAGGED), key=lambda one: -one.steps)
    (pool, shards), weights = local.shards(work), local.layout.first(module, local.device)
    padding = Padding(local_training(module, clients_of(SIZES, **data))[0])
    with suited_to_vmap():
        chunk = Trainer(local, None, Tuning(), padding).train(work, pool, draw_batches(0, work, shards), weights)
    assert chunk.weighted_sum([1.0] * 6).is_meta


def test_scoring_through_the_kernels_gives_the_modules_outputs():
    module, inputs = zoo.Tutorial().eval(), torch.randn(37, 2, 8, 8)
    with torch.no_grad():
        torch.testing.assert_close(with_native_kernels(module, native.kernels())(inputs), module(inputs))


def test_scoring_leaves_a_real_tensor_in_a_buffer_that_the_module_assigns():
    class Tracking(zoo.Tutorial):
        def forward(self, x):
            self.peak = self.peak + x.max()
            return super().forward(x) * self.peak

    module, inputs = Tracking(), torch.ones(5, 2, 8, 8)
    module.register_buffer("peak", torch.zeros(()))
    with torch.no_grad():
        with_native_kernels(module, native.kernels())(inputs)
    assert (type(module.peak), float(module.peak)) == (torch.Tensor, 1)


def test_the_tuner_takes_no_path_that_fails_the_self_check(measured):
    def halved_through_a_view(x):
        x.view(len(x), -1).mul_(0.5)
        return x.flatten(1)

    measured.append(having(kernels="portable"))
    module = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 7), zoo.Apply(halved_through_a_view), torch.nn.Linear(12, 3))
    assert choice_for(zoo.Tutorial()).tuning["kernels"] == "portable"
    assert choice_for(module).tuning["kernels"] == "native"


def test_what_a_suite_pins_leaves_each_run_its_own_self_check(measured):
    measured.append(having(chunk_mb=430))
    pinned = EngineSettings().pinned(choice_for(zoo.Tutorial())).model_dump()
    measured.append(having(chunk_mb=48))
    assert choice_for(zoo.Tutorial(), **pinned).tuning["chunk_mb"] == 430
    assert "(Apply)" in choice_for(zoo.UNBATCHABLE["centring"][0](), zoo.VECTOR, **pinned).fallback


def test_pytorchs_own_precision_setting_is_kept(simulate, request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "none"))
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    for precision in ("float32", "mixed"):
        assert simulate({"engine.precision": precision}).summary["accuracy"] > 0.5
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
