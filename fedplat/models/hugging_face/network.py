"""A model of transformers as the engines take one: from a padded tensor of tokens to scores."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from fedplat.core.errors import InputError
from fedplat.models.cost import Trimming


class TextModel(Trimming):
    """A negative token is padding. A text's scores do not depend on how much of it there is."""

    def __init__(self, network: Any, pad_token: int, is_causal: bool) -> None:
        super().__init__()
        self.network, self.pad_token, self.is_causal = network, pad_token, is_causal
        plain = network.get_base_model() if hasattr(network, "get_base_model") else network
        self.takes_positions = "position_ids" in inspect.signature(plain.forward).parameters

    def costliest(self, inputs: Tensor) -> Tensor:
        return inputs.masked_fill(inputs < 0, self.pad_token)

    def forward(self, tokens: Tensor) -> Tensor:
        if tokens.is_floating_point() or tokens.ndim != 2:
            raise InputError(
                f"model.kind: a pretrained model reads texts, and the data gives {tokens.dtype} of shape "
                f"{tuple(tokens.shape[1:])}. Set data.kind = 'text'."
            )
        # The batched engine's stand-in for many clients' batches has no values that Python could branch on.
        has_values = type(tokens) is Tensor
        if has_values and not self.is_causal:
            tokens = tokens[:, : int((tokens >= 0).sum(1).max())]
        is_real = tokens >= 0
        inputs = {"input_ids": tokens.masked_fill(~is_real, self.pad_token), "attention_mask": is_real.long()}
        if self.is_causal and (self.training or not has_values):
            # In training the padding comes last, where no real token sees it.
            inputs["attention_mask"] = torch.tensor(1, device=tokens.device).expand(tokens.shape)
        elif self.is_causal and self.takes_positions:
            # A prompt is padded in front.
            inputs["position_ids"] = (is_real.cumsum(1) - 1).clamp(min=0)
        scores: Tensor = self.network(**inputs).logits
        return scores
