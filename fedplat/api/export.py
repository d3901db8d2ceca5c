"""`fedplat.export`: a finished run's model as ONNX, checked against PyTorch."""

from __future__ import annotations

import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedplat.core import extras, trees
from fedplat.core.errors import InputError, describe
from fedplat.core.files import PathLike, check_new, file_in, user_path, write_new
from fedplat.core.trees import Tree
from fedplat.data.federated import Samples, zero_labels, zeros_like
from fedplat.data.items import Columns, Items
from fedplat.data.lazy import LazySamples, Reader
from fedplat.data.preprocessing import Form, Preprocessing
from fedplat.models.calling import Call
from fedplat.models.cost import plain_attention
from fedplat.models.hugging_face import saving
from fedplat.models.hugging_face.network import TextModel
from fedplat.models.registry import HuggingFace
from fedplat.runner.prepare import PassedModel
from fedplat.runner.trained_model import RunLike, stored_run, trained

_OPSET = 17
#: Of the largest output, or of 1 if that is more.
_TOLERANCE = 1e-4


def export(
    run: RunLike,
    out: PathLike | None = None,
    *,
    model: PassedModel | None = None,
    cluster: int | None = None,
    client: int | None = None,
) -> Path:
    """Write a finished run's model as ONNX, with its preprocessing in the metadata, and return the file's path.

    It is written only if ONNX's reference implementation gives PyTorch's outputs, at two other batch sizes than it was
    traced with. `out` is by default `model.onnx` in the run folder, and must not exist. `cluster` and `client` choose a
    model as they do for `evaluate`.

    A pretrained model is written as a folder that peft or transformers loads, by default `model` in the run folder.
    """
    return export_checked(run, out, model, cluster, client)[0]


def _made_up(known: Preprocessing, count: int) -> list[Tensor]:
    """A tensor for each of the model's inputs."""
    generator = torch.Generator().manual_seed(count)

    def one(form: Form) -> Tensor:
        shape, kind = (count, *form.shape), getattr(torch, form.type)
        if form.type == "float32":
            return (torch.rand if known.full_scale else torch.randn)(shape, generator=generator)
        if known.inputs is not None:
            # It may be a mask or a length.
            return torch.ones(shape, dtype=kind)
        # Unless the inputs are tokens, only 0 and 1 are sure to be in range.
        return torch.randint(known.outputs if known.task == "next-token" else 2, shape, generator=generator).to(kind)

    return list(map(one, known.inputs or [Form(shape=known.input_shape, type=known.input_type)]))


def _as_batch(known: Preprocessing, tensors: Sequence[Tensor]) -> Tree:
    if known.inputs is None:
        return tensors[0]
    names = [form.name for form in known.inputs]
    return dict(zip(names, tensors, strict=True)) if all(names) else tuple(tensors)


class _Flat(nn.Module):
    """It takes each input as an argument, and returns the scores alone."""

    def __init__(self, module: nn.Module, call: Call, known: Preprocessing) -> None:
        super().__init__()
        self.module, self.call, self.known, self.training = module, call, known, False

    def forward(self, *inputs: Tensor) -> Tensor:
        labels = zero_labels(self.known, len(inputs[0])) if self.call.labels_as else None
        scores: Tensor = self.call.scores(self.call(self.module, _as_batch(self.known, inputs), labels))
        return scores


def _examples(known: Preprocessing) -> Samples:
    if known.inputs is None:
        return zeros_like(known)
    if not known.inputs:
        raise InputError("model: its inputs are more than a dict or a tuple of tensors, which is all that ONNX takes.")
    items = Items("inputs", Columns(_as_batch(known, _made_up(known, 4)), torch.zeros(4), 4))
    return LazySamples(torch.arange(4), torch.zeros(4), reader=Reader([items], known, is_labelled=False))


class _PlainRmsNorm(TorchFunctionMode):
    """ONNX has no RMSNorm at this version, so it is traced as its arithmetic."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (self._spelt_out if func is functional.rms_norm else func)(*args, **kwargs or {})

    @staticmethod
    def _spelt_out(input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Any:
        squares = (input * input).mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
        scaled = input / (squares + (torch.finfo(input.dtype).eps if eps is None else eps)).sqrt()
        return scaled if weight is None else scaled * weight


def export_checked(
    run: RunLike, out: PathLike | None, model: PassedModel | None, cluster: int | None, client: int | None
) -> tuple[Path, float]:
    """The file, and the largest difference that was found."""
    stored, traced = stored_run(run, cluster, client, []), io.BytesIO()
    known, folder = stored.known, stored.run.path
    loaded = trained(stored, model, _examples(known))
    name = "model" if cluster is None else f"cluster-{cluster}"
    name = name if client is None else f"client-{client}"
    if isinstance(settings := stored.experiment.model, HuggingFace) and isinstance(loaded.module, TextModel):
        path = folder / name if out is None else user_path(out)
        return path, saving.save(loaded.module, settings.files, known, path)
    extras.require("export", "onnx", "onnx")
    path = file_in(folder if out is None else user_path(out), f"{name}.onnx")
    check_new(path)

    call = loaded.criterion.call
    # A module of one tensor is traced as it is, so that its weights keep their names.
    module = loaded.module if call == Call() and known.inputs is None else _Flat(loaded.module, call, known)
    names = [form.name or f"inputs_{place}" for place, form in enumerate(known.inputs or ())] or ["inputs"]

    # ONNX Runtime would be faster, but it sends telemetry.
    import onnx
    from onnx.reference import ReferenceEvaluator

    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), plain_attention():
            with _PlainRmsNorm():
                torch.onnx.export(
                    module,
                    tuple(_made_up(known, 2)),
                    traced,  # type: ignore[arg-type]
                    input_names=names,
                    output_names=["outputs"],
                    opset_version=_OPSET,
                    dynamo=False,
                    dynamic_axes={name: {0: "batch"} for name in (*names, "outputs")},
                )
            graph = onnx.load_from_string(traced.getvalue())
            onnx.checker.check_model(graph)
            reference, gaps = ReferenceEvaluator(graph), []
            for inputs in (_made_up(known, count) for count in (1, 3)):
                expected = module(*trees.cloned(inputs)).numpy()
                given = {name: own.numpy() for name, own in zip(names, inputs, strict=True)}
                found = reference.run(None, given)[0].reshape(expected.shape)
                gaps.append(float(np.abs(found - expected).max() / max(1.0, np.abs(expected).max())))
    except Exception as error:
        raise InputError(f"model: it cannot be exported to ONNX and checked: {describe(error)}") from error
    if not all(gap <= _TOLERANCE for gap in gaps):
        raise InputError(
            f"model: as ONNX its outputs differ from PyTorch's by {max(gaps):.2g}, so nothing was written. Its forward "
            "may branch on values or on the batch's size, or draw random numbers."
        )
    onnx.helper.set_model_props(graph, {"fedplat.preprocessing": known.as_json()})
    write_new(path, graph.SerializeToString())
    return path, max(gaps)
