"""The kinds of model that an experiment can name. Building imports torch; naming does not."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import ConfigDict, Field, model_validator

from fedplat.core import hub_names, usercode
from fedplat.core.errors import InputError
from fedplat.core.settings import PASSED, Part, Slot, bad_key
from fedplat.data.hub import ModelFiles
from fedplat.data.tokenizers import ModelTokenizer
from fedplat.models.hugging_face.settings import Lora

if TYPE_CHECKING:
    from torch import nn


class Model(Part):
    @abstractmethod
    def build(self, input_shape: tuple[int, ...], classes: int, task: str = "classification") -> nn.Module:
        """A fresh module for inputs of `input_shape`, which leaves out the batch dimension."""

    @property
    def own_tokenizer(self) -> ModelTokenizer | None:
        """What texts must be read with, for a model that brings its own."""
        return None


class Linear(Model):
    """Softmax regression on the flattened input."""

    kind: str = "linear"

    def build(self, input_shape: tuple[int, ...], classes: int, task: str = "classification") -> nn.Module:
        from fedplat.models.networks import mlp

        return mlp(input_shape, [], classes)


class Mlp(Model):
    """Fully connected layers with ReLU, on the flattened input."""

    kind: str = "mlp"
    hidden: list[Annotated[int, Field(ge=1, le=100_000)]] = Field([200, 200], description="widths of the hidden layers")

    def build(self, input_shape: tuple[int, ...], classes: int, task: str = "classification") -> nn.Module:
        from fedplat.models.networks import mlp

        return mlp(input_shape, self.hidden, classes)


class LeNet(Model):
    """Two 5x5 convolutions of 6 and 16 channels with max-pooling, then layers of 120 and 84."""

    kind: str = "lenet"

    def build(self, input_shape: tuple[int, ...], classes: int, task: str = "classification") -> nn.Module:
        from fedplat.models.networks import lenet

        if len(input_shape) != 3 or min(input_shape[1:]) < 16:
            raise InputError(
                f"model.kind: lenet needs images of at least 16x16 pixels, but a sample has the shape "
                f"{input_shape}. Use mlp or linear, or data such as fashion-mnist."
            )
        return lenet(input_shape, classes)


class ResNet18(Model):
    """ResNet-18. Up to 64 pixels a side, its first convolution is 3x3, with no pooling."""

    kind: str = "resnet18"
    norm: Literal["group", "batch"] = Field("group", description="GroupNorm suits clients whose data differ")
    groups: int = Field(2, ge=1, description="GroupNorm's groups")
    width: int = Field(64, ge=1, le=1024, description="channels of the first stage")

    def build(self, input_shape: tuple[int, ...], classes: int, task: str = "classification") -> nn.Module:
        from fedplat.models.networks import resnet18

        if len(input_shape) != 3:
            raise InputError(f"model.kind: resnet18 needs images, but a sample has the shape {input_shape}.")
        return resnet18(input_shape, classes, self.width, self.groups if self.norm == "group" else None)


class Lstm(Model):
    """A character LSTM: an embedding, recurrent layers, and a score for each next token."""

    kind: str = "lstm"
    embedding: int = Field(16, ge=1, le=10_000, description="width of a token's vector")
    hidden: int = Field(128, ge=1, le=10_000, description="width of a layer")
    layers: int = Field(1, ge=1, le=16, description="recurrent layers")

    def build(self, input_shape: tuple[int, ...], classes: int, task: str = "classification") -> nn.Module:
        from fedplat.models.networks import TokenLstm

        if len(input_shape) != 1 or task == "regression":
            raise InputError("model.kind: lstm predicts the next of a row of tokens. Use data such as text.")
        return TokenLstm(classes, self.embedding, self.hidden, self.layers, last_only=task != "next-token")


class HuggingFace(Model):
    """A pretrained model of text. NAME is its name on the Hugging Face Hub, or its folder."""

    kind: str = f"{hub_names.PREFIX}NAME"
    revision: str | None = Field(None, min_length=1, description="a commit, tag or branch on the Hub; none: main")
    lora: Lora | None = Field(None, description="train only this adapter and the head; none: the whole model")
    length: int | None = Field(
        None,
        ge=2,
        le=10**5,
        description="tokens in a sample of texts from Python, which have no data.length; none: 128",
    )

    @model_validator(mode="after")
    def _is_named(self) -> HuggingFace:
        if not self.files.name.strip():
            raise bad_key("kind", f"found {self.kind!r}. Add a name or a folder, as in 'hf:distilbert/distilgpt2'.")
        return self

    @property
    def files(self) -> ModelFiles:
        return ModelFiles(self.kind, self.revision)

    @property
    def own_tokenizer(self) -> ModelTokenizer:
        return ModelTokenizer(self.files, self.length)

    def build(self, input_shape: tuple[int, ...], classes: int, task: str = "classification") -> nn.Module:
        from fedplat.models.hugging_face import loading

        return loading.build(self.files, self.lora, input_shape[0], classes, task)


class PassedModel(Model):
    """Stands in the stored experiment for a module that was passed from Python."""

    kind: str = PASSED

    def build(self, input_shape: tuple[int, ...], classes: int, task: str = "classification") -> nn.Module:
        raise InputError("model.kind: 'python' means that the module is passed as fedplat.simulate(..., model=...).")


class UsersModel(Model):
    """A function or class of the user's. The table's other keys are its keyword arguments."""

    model_config = ConfigDict(extra="allow")

    def build(self, input_shape: tuple[int, ...], classes: int, task: str = "classification") -> nn.Module:
        try:
            builder = usercode.load(self.kind)
        except InputError as error:
            raise InputError(f"model.kind: {error}") from error
        return call_builder(builder, input_shape, classes, self.model_extra or {})


def call_builder(builder: Any, input_shape: tuple[int, ...], classes: int, arguments: dict[str, Any]) -> nn.Module:
    """Call a user's builder. It gets `input_shape` and `classes` if it has parameters of those names."""
    from torch import nn

    if isinstance(builder, nn.Module) or not callable(builder):
        raise InputError(f"model: found a {type(builder).__name__}. Name a function or class that builds the module.")
    module = usercode.call(builder, {"input_shape": input_shape, "classes": classes}, arguments)
    if not isinstance(module, nn.Module):
        raise InputError(f"model: the builder returned a {type(module).__name__}. It should return a torch.nn.Module.")
    return module


class _ModelSlot(Slot[Model]):
    @property
    def own_kind(self) -> str:
        return "file.py:name or module:name: Your own function or class. The other keys are its arguments."

    def part_class(self, kind: object) -> type[Model]:
        return HuggingFace if hub_names.is_pretrained(kind) else super().part_class(kind)

    def users_class(self, reference: str) -> type[Model]:
        return UsersModel


MODELS = _ModelSlot("model", Mlp, Linear, LeNet, ResNet18, Lstm, HuggingFace, PassedModel)
