"""Decides whether the batched engine may train a module, by trying it against the sequential one.

Nothing is assumed about a user's code. Four made-up clients of different sizes, batch sizes, step counts and
rates train on both engines, on the CPU, with random draws replaced by constants. This finds what the engine cannot
do at all, and names the layer. It is no proof: `padding.py` has that for what is padded, and `mlp_detect.py` for the
MLP kernel.
"""

from __future__ import annotations

import logging
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from fedplat.clients.engines.base import Batches, LocalTraining, draw_batches
from fedplat.clients.engines.batched import native
from fedplat.clients.engines.batched.client_tensor import NotBatchable, PerClient
from fedplat.clients.engines.batched.function_mode import suited_to_vmap
from fedplat.clients.engines.batched.padding import Padding
from fedplat.clients.engines.batched.trainer import Trainer
from fedplat.clients.engines.batched.tuning import Tuning
from fedplat.clients.engines.sequential import SequentialEngine
from fedplat.core import seeding
from fedplat.core.dispatch_mode import ConstantDraws
from fedplat.core.errors import describe
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.core.work import Work
from fedplat.data.federated import PartitionedData, example
from fedplat.models.calling import scores_in

log = logging.getLogger("fedplat")
# The first client is padded in its first step, so its layers' outputs show where padding leaks.
# The third ends on a lone sample.
_WORK = [
    Work(round=1, client=0, samples=9, batch_size=5, steps=2, lr=0.004),
    Work(round=1, client=1, samples=13, batch_size=7, steps=2, lr=0.002),
    Work(round=1, client=2, samples=7, batch_size=6, steps=2, lr=0.003),
    Work(round=1, client=3, samples=6, batch_size=6, steps=1, lr=0.006),
]
#: For a loss that cannot be given padding.
_EQUAL_WORK = [replace(work, samples=11, batch_size=5, steps=work.steps + 1) for work in _WORK]
_WHY = "the module may mix the samples of a batch, depend on their number, or keep state outside its buffers"


def compare_engines(local: LocalTraining, tuning: Tuning, is_insisted: bool = False) -> tuple[str | None, bool]:
    """Why the batched engine cannot train this module, naming the layer, or None; and whether it needs one worker.

    If it `is_insisted` on, it takes batches that cannot be joined one client at a time. Threads would share torch's one
    generator, whose draws would then not repeat, and whatever hooks write to. Dropout does not use that generator.
    """
    obstacle, states = _tried(local, tuning, is_insisted)
    return obstacle, any(layer._forward_hooks for layer in local.module.modules()) or len(states) != 1


def shares_draws(local: LocalTraining, tuning: Tuning) -> bool:
    """Whether a chunk's clients draw from one global generator, so that each one's numbers depend on its company."""
    return len(_tried(local, tuning, True)[1]) > 1


def _tried(local: LocalTraining, tuning: Tuning, is_insisted: bool) -> tuple[str | None, set[bytes]]:
    states = list[bytes]()
    with seeding.seeded_module(local.seed, "self_check", 0, 0, torch.device("cpu")):
        return _obstacle(local, replace(tuning, precision="float32"), is_insisted, states), set(states)


def _obstacle(local: LocalTraining, tuning: Tuning, is_insisted: bool, states: list[bytes]) -> str | None:
    """`states` gets those of the global generators, before and after the batched engine's turn."""
    for name, layer in local.module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            return f"{_name(local.module, name)} is compiled by TorchScript"
        if layer._backward_hooks or layer._backward_pre_hooks:
            return f"{_name(local.module, name)} has a backward hook"
    cpu, padding = torch.device("cpu"), Padding(local)
    work = _EQUAL_WORK if padding.takes_loss and padding.obstacle else _WORK
    if padding.stacked.obstacle:
        return None if is_insisted else padding.stacked.obstacle
    owners = np.repeat([w.client for w in work], [w.samples for w in work])
    pool = example(local.data, len(owners)).to(cpu)
    data = PartitionedData.from_owners(pool, owners, len(_WORK), local.data.preprocessing)
    # Adam would turn the rounding in a gradient that should be zero into a full step.
    small = replace(local, data=data, device=cpu, settings=local.settings.model_copy(update={"optimizer": "sgd"}))
    sequential = SequentialEngine(small)
    batched, again = (Trainer(small, native.chosen(tuning.kernels), tuning, padding, is_trial=True) for _ in range(2))
    weights = local.layout.read(sequential.module)
    batches = draw_batches(local.seed, work, data.shards([w.client for w in work])[1])
    is_padding = np.arange(batches.rows.shape[2]) >= batches.counts[:, :, None]
    repadded = Batches(np.where(is_padding, len(pool) - 1, batches.rows), batches.counts)

    with ConstantDraws():
        with _first_outputs(sequential.module) as expected_outputs:
            expected = list(sequential.train(work, weights))
        try:
            states.append(seeding.states())
            with suited_to_vmap(), _first_outputs(batched.module) as outputs:
                found = batched.train(work, pool, batches, weights)
            states.append(seeding.states())
            with suited_to_vmap(), _first_outputs(again.module) as other_outputs:
                again.train(work, pool, repadded, weights)
        except Exception as error:
            reason = str(error) if isinstance(error, NotBatchable) else describe(error)
            layer = _layer_that_raised(batched.module, error)
            return f"{_name(batched.module, layer)} cannot be batched: {reason.rstrip('.')}"

    real, is_ragged = _WORK[0].batch_size, local.data.preprocessing.is_ragged
    # Other padding must change nothing at all. Against the other engine there is rounding to allow for.
    for reference, tolerance in ((other_outputs, 1e-6), (expected_outputs, 1e-3)):
        if not _close(*_overlap(outputs[""], reference[""], real, is_ragged), tolerance):
            layer = _first_to_differ(outputs, reference, tolerance)
            return f"{_name(batched.module, layer)} gives other outputs when batched: {_WHY}"
    wrong = _wrong_entry(local, found, expected, weights)
    if wrong is not None:
        return f"{_name(batched.module, wrong.rpartition('.')[0])} trains to another {wrong!r} when batched: {_WHY}"
    if padding.obstacle:
        log.info("Only clients with equal batches are trained together, since %s.", padding.obstacle)
    return None


@contextmanager
def _first_outputs(module: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Collect what each layer first returns for the first client, in the order in which they return."""
    outputs: dict[str, Tensor] = {}

    def keep(name: str, output: object) -> None:
        if isinstance(output := output if name else scores_in(output), Tensor) and name not in outputs:
            with torch._C.DisableTorchFunction():
                outputs[name] = (output.stack[0] if isinstance(output, PerClient) else output).detach().clone()

    hooks = [
        layer.register_forward_hook(lambda _, __, output, name=name: keep(name, output))
        for name, layer in module.named_modules()
    ]
    try:
        yield outputs
    finally:
        for hook in hooks:
            hook.remove()


def _overlap(found: Tensor, expected: Tensor, samples: int, is_ragged: bool) -> tuple[Tensor, Tensor]:
    """The first samples of both. Where they differ in size, one may have been padded further."""
    if not found.ndim or found.ndim != expected.ndim:
        return found, expected
    sizes = map(min, found.shape[1:], expected.shape[1:]) if is_ragged else ()
    within = slice(samples), *map(slice, sizes)
    return found[within], expected[within]


def _close(found: Tensor, expected: Tensor, tolerance: float, floor: float = 0.0) -> bool:
    if found.shape != expected.shape:
        return False
    found, expected = (tensor.double().nan_to_num(0, 0, 0) for tensor in (found, expected))
    return bool((found - expected).norm() <= tolerance * expected.norm() + floor)


def _first_to_differ(outputs: dict[str, Tensor], reference: dict[str, Tensor], tolerance: float) -> str:
    real = _WORK[0].batch_size
    for name, output in outputs.items():
        if name in reference and output.ndim and not _close(output[:real], reference[name][:real], tolerance):
            return name
    return ""


def _wrong_entry(local: LocalTraining, found: Updates, expected: Sequence[Updates], start: Weights) -> str | None:
    """The last parameter, or else a buffer, on which the engines disagree."""
    for client, (delta, reference) in enumerate(zip(found.deltas(), expected, strict=True)):
        whole = reference.deltas()[0]
        mine, theirs, starts = (local.layout.views(vector) for vector in (delta, whole, start.vector))
        for name in reversed(mine):
            rounding = 1e-3 * whole.nan_to_num(0, 0, 0).norm() + 1e-6 * starts[name].norm()
            if not _close(mine[name], theirs[name], 0.05, float(rounding)):
                return name
        for name, buffer in found.buffers.items():
            found_values, values, before = buffer[client], reference.buffers[name][0], start.buffers[name]
            if values.is_floating_point():
                rounding = 1e-6 * (1 + before.nan_to_num(0, 0, 0).norm())
                if not _close(found_values - before, values - before, 1e-2, float(rounding)):
                    return name
            elif not torch.equal(found_values, values):
                return name
    return None


def _layer_that_raised(module: nn.Module, error: Exception) -> str:
    """The innermost layer that was running when `error` was raised."""
    names = {id(layer): name for name, layer in module.named_modules()}
    owners = (id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__))
    return ["", *(names[owner] for owner in owners if owner in names)][-1]


def _name(module: nn.Module, layer: str) -> str:
    kind = type(module.get_submodule(layer)).__name__
    return f"layer {layer!r} ({kind})" if layer else f"{kind}.forward"
