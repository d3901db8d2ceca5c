"""One client's task on the sequential engine: its batches, and the step that [train] describes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fedplat.clients.algorithms.base import Start
from fedplat.clients.algorithms.stage import offset_of
from fedplat.clients.engines.base import LocalTraining, Pacing, StepRule, draw_batches
from fedplat.clients.engines.feed import Feed
from fedplat.clients.engines.replica import Replica
from fedplat.core.errors import RunError
from fedplat.core.trees import Batch, Tree
from fedplat.core.weights import Weights, assign, extras_in
from fedplat.core.work import Work, clip_factor
from fedplat.models.clone import copy_of


class SequentialTask:
    """A `LocalTask`."""

    def __init__(
        self,
        local: LocalTraining,
        replica: Replica,
        work: Work,
        model: Weights,
        start: Start | None,
        pace: Pacing,
        own: Mapping[str, Tensor],
    ) -> None:
        """`own` has the tensors that the client starts from in place of the model's."""
        self._local, self._replica, self._model, self._pace, self._own = local, replica, model, pace, own
        self.work, self.module = work, replica.module
        self.start = start or Start(model.vector, extras_in(model.buffers), {}, local.settings)
        # A local layer has no global value to be pulled toward. It stands for itself, so its distance stays zero.
        self._first = {name: parameter.detach() for name, parameter in replica.parameters.items()}
        self._first |= local.layout.views(model.vector)
        offset = offset_of(local.algorithm, start)
        self._offsets = {} if offset is None else local.layout.views(offset)
        #: The optimiser's state, by parameter.
        self._moments: dict[str, Any] = {}
        #: The batches that have been handed out, and the size of the last.
        self.steps = self._count = 0
        #: Those of the last batch, for a module that takes them.
        self._labels: Tree = None
        self._batches = self._draw()

    def run(self) -> Tensor:
        """Have the algorithm take its steps. Returns its mean loss, by samples."""
        if self._local.step_rule:
            return self._follow(self._local.step_rule)
        losses, total, samples = self._local.algorithm.train(self), self._model.vector.new_zeros(1), 0
        for loss in losses if isinstance(losses, Iterator) else ():
            if not (isinstance(loss, float) or (isinstance(loss, Tensor) and loss.numel() == 1)):
                raise RunError(f"strategy.objective: its train yielded {loss!r:.40}, but a loss is one number.")
            total += torch.as_tensor(loss).detach().reshape(()) * self._count
            samples += self._count
        if not samples:
            raise RunError("strategy.objective: its train should go through task.batches(), and yield each one's loss.")
        return total / samples

    def _follow(self, rule: StepRule) -> Tensor:
        parameters, criterion = self._replica.parameters, self._replica.criterion
        for gradients in rule.gradients(self._local, self.work, self.module, parameters, criterion, self._pace):
            self.steps += 1
            # This sum has just those gradients.
            self.step(torch.stack([(parameters[name] * own).sum() for name, own in gradients.items()]).sum())
        return self._model.vector.new_zeros(1)

    def batches(self) -> Iterator[Batch]:
        return self._batches

    def _draw(self) -> Iterator[Batch]:
        pool, shards = self._local.shards([self.work])
        batches = draw_batches(self._local.seed, [self.work], shards)
        feed = Feed(self._local, [self.work], pool, batches)
        for count in self._pace(batches.counts[:, 0].tolist()):
            self.steps, self._count = self.steps + 1, count
            inputs, self._labels = feed.one(self.steps - 1, 0)
            yield inputs, self._labels

    def forward(self, inputs: Tree) -> Any:
        call = self._replica.criterion.call
        if len(inputs) > 1 if isinstance(inputs, Tensor) and not self._local.data.is_lazy else self._count > 1:
            return call(self.module, inputs, self._labels)
        return call.single(self.module, inputs, self._labels, self._local.smallest_batch)

    def loss(self, outputs: Any, labels: Tree) -> Tensor:
        return self._replica.criterion.loss(outputs, labels)

    def frozen(self, vector: Tensor) -> nn.Module:
        module = copy_of(self._local.module, self._local.device)
        self._local.layout.write(module, Weights(vector, self._model.buffers))
        assign(module, self._own)
        return module.eval().requires_grad_(False)

    def step(self, loss: Tensor) -> None:
        if not self._replica.trains:
            return
        penalty = self._local.algorithm.penalty(self._replica.parameters, self._first)
        if isinstance(penalty, int | float) and penalty:
            raise RunError("strategy.objective: its penalty is a plain number, which has no gradient. Return a tensor.")
        (loss if penalty is None else loss + penalty).backward()
        with torch.no_grad():
            gradients = self._take_gradients()
            if (most := self._local.settings.clip_norm) is not None and gradients:
                factor = clip_factor(torch.stack([gradient.norm() for gradient in gradients.values()]).norm(), most)
                gradients = {name: gradient * factor for name, gradient in gradients.items()}
            for name, gradient in gradients.items():
                self._apply(name, gradient)

    def _take_gradients(self) -> dict[str, Tensor]:
        """With the algorithm's offset and pull. As in torch.optim, a parameter that has no gradient stays."""
        gradients, pull = {}, self._local.algorithm.pull
        for name, parameter in self._replica.parameters.items():
            if parameter.grad is not None:
                gradient, parameter.grad = parameter.grad.to_dense(), None
                if name in self._offsets:
                    gradient = gradient + self._offsets[name]
                gradients[name] = gradient + pull * (parameter - self._first[name]) if pull else gradient
        return gradients

    def _apply(self, name: str, gradient: Tensor) -> None:
        """The rule of torch.optim's SGD, Adam or AdamW."""
        settings, parameter, kept = self._local.settings, self._replica.parameters[name], self._moments
        # A rate past float32's range must diverge like any other, where torch would refuse to convert it.
        lr = min(self.work.lr, torch.finfo(torch.float32).max)
        if settings.decoupled_decay:
            parameter.sub_(parameter * settings.decoupled_decay, alpha=lr)
        elif settings.weight_decay:
            gradient = gradient + settings.weight_decay * parameter
        if settings.momentum:
            if name in kept:
                gradient = kept[name].mul_(settings.momentum).add_(gradient)
            kept[name] = gradient
        elif settings.is_adam:
            first, second, step = kept.get(name) or (torch.zeros_like(parameter), torch.zeros_like(parameter), 0)
            kept[name], gradient = (first, second, step + 1), settings.adam_step(first, second, gradient, step + 1)
        parameter.sub_(gradient, alpha=lr)
