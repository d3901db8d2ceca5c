"""`fedplat.export`: a finished run's model as ONNX, checked against PyTorch."""

from __future__ import annotations

import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedplat.core import extras
from fedplat.core.errors import InputError, describe
from fedplat.core.files import PathLike, check_new, file_in, user_path, write_new
from fedplat.data.preprocessing import Preprocessing
from fedplat.models.cost import plain_attention
from fedplat.models.hugging_face import saving
from fedplat.models.hugging_face.network import TextModel
from fedplat.models.registry import HuggingFace
from fedplat.runner.prepare import PassedModel
from fedplat.runner.trained_model import RunLike, trained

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


def _inputs(preprocessing: Preprocessing, count: int) -> Tensor:
    shape, generator = (count, *preprocessing.input_shape), torch.Generator().manual_seed(count)
    if preprocessing.input_type == "float32":
        return (torch.rand if preprocessing.full_scale else torch.randn)(shape, generator=generator)
    # Unless the inputs are tokens, only 0 and 1 are sure to be in range.
    tokens = preprocessing.outputs if preprocessing.task == "next-token" else 2
    return torch.randint(tokens, shape, generator=generator).to(getattr(torch, preprocessing.input_type))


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
    loaded, traced = trained(run, model, cluster, client, []), io.BytesIO()
    name = "model" if cluster is None else f"cluster-{cluster}"
    name = name if client is None else f"client-{client}"
    if isinstance(settings := loaded.experiment.model, HuggingFace) and isinstance(loaded.module, TextModel):
        path = loaded.folder / name if out is None else user_path(out)
        return path, saving.save(loaded.module, settings.files, loaded.known, path)
    extras.require("export", "onnx", "onnx")
    path = file_in(loaded.folder if out is None else user_path(out), f"{name}.onnx")
    check_new(path)

    # ONNX Runtime would be faster, but it sends telemetry.
    import onnx
    from onnx.reference import ReferenceEvaluator

    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), plain_attention():
            with _PlainRmsNorm():
                torch.onnx.export(
                    loaded.module,
                    (_inputs(loaded.known, 2),),
                    traced,  # type: ignore[arg-type]
                    input_names=["inputs"],
                    output_names=["outputs"],
                    opset_version=_OPSET,
                    dynamo=False,
                    dynamic_axes={"inputs": {0: "batch"}, "outputs": {0: "batch"}},
                )
            graph = onnx.load_from_string(traced.getvalue())
            onnx.checker.check_model(graph)
            reference, gaps = ReferenceEvaluator(graph), []
            for inputs in (_inputs(loaded.known, count) for count in (1, 3)):
                expected = loaded.module(inputs.clone()).numpy()
                found = reference.run(None, {"inputs": inputs.numpy()})[0].reshape(expected.shape)
                gaps.append(float(np.abs(found - expected).max() / max(1.0, np.abs(expected).max())))
    except Exception as error:
        raise InputError(f"model: it cannot be exported to ONNX and checked: {describe(error)}") from error
    if not all(gap <= _TOLERANCE for gap in gaps):
        raise InputError(
            f"model: as ONNX its outputs differ from PyTorch's by {max(gaps):.2g}, so nothing was written. Its forward "
            "may branch on values or on the batch's size, or draw random numbers."
        )
    onnx.helper.set_model_props(graph, {"fedplat.preprocessing": loaded.known.as_json()})
    write_new(path, graph.SerializeToString())
    return path, max(gaps)
