"""Builds a pretrained model for a task, with any adapter."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from fedplat.core.errors import InputError, describe, suggest
from fedplat.data.hub import LOCAL_AND_NO_CODE, ModelFiles, loading
from fedplat.data.tokenizers import ModelTokenizer
from fedplat.models import frozen
from fedplat.models.hugging_face.network import TextModel
from fedplat.models.hugging_face.settings import Lora


def build(files: ModelFiles, lora: Lora | None, length: int, outputs: int, task: str) -> TextModel:
    """For rows of `length` tokens. A new head, and an adapter's A, are drawn from torch's generator."""
    tokenizer, is_causal = ModelTokenizer(files), task == "next-token"
    network, head = pretrained(files, tokenizer.loaded.pad_token_id, None if is_causal else outputs)
    _check_sizes(files, network, tokenizer.loaded, length)
    if is_causal:
        _check_causal(files, network)
    if lora:
        network = _adapted(network, lora, head)
        # A loaded tensor may be a view of its file, which could change under it.
        frozen.share(network, {key: own.held_on(own.device) for key, own in frozen.stand_ins(network).items()})
    module = TextModel(network, tokenizer.loaded.pad_token_id, is_causal)
    frozen.note_origin(module, "tokenizer", tokenizer.digest())
    return module.train()


def pretrained(files: ModelFiles, pad_token: int, outputs: int | None) -> tuple[Any, list[str]]:
    """A classifier with so many `outputs`, or else a language model; and the layers of a classifier's head."""
    folder = files.folder()
    with loading(files, "to predict the next token" if outputs is None else "to classify texts"):
        import transformers

        config = transformers.AutoConfig.from_pretrained(folder, **LOCAL_AND_NO_CODE)
        if config.is_encoder_decoder:
            raise InputError(f"model.kind: {files.name} has an encoder and a decoder. Name a model with one of them.")
        config.pad_token_id, config.use_cache = pad_token, False
        kind: Any = transformers.AutoModelForCausalLM
        if outputs is not None:
            kind, config.num_labels = transformers.AutoModelForSequenceClassification, outputs
        network, report = kind.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            # A configuration may name a kernel to fetch from the Hub. This leaves the choice to transformers.
            attn_implementation=None,
            experts_implementation=None,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **LOCAL_AND_NO_CODE,
        )
    body, fresh = network.base_model_prefix, {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    head = [name for name, layer in network.named_children() if name != body and list(layer.parameters())]
    # A model that was saved from another task may have no pooler, which is then trained with the head.
    head += [f"{body}.pooler"] * any(name.startswith(f"{body}.pooler.") for name in fresh)
    head = [] if outputs is None else head
    for name in sorted(name for name in fresh if not name.startswith(tuple(f"{layer}." for layer in head))):
        advice = " It may not be a causal language model. To classify texts, set data.label." * (outputs is None)
        raise InputError(f"model.kind: the weights of {files.name} lack {name}, or have it in another shape.{advice}")
    return network, head


def _check_sizes(files: ModelFiles, network: Any, tokenizer: Any, length: int) -> None:
    if length > (most := min(getattr(network.config, "max_position_embeddings", length), tokenizer.model_max_length)):
        raise InputError(f"data.length: found {length:,}, but {files.name} takes at most {most:,} tokens.")
    if len(tokenizer) > (known := network.get_input_embeddings().num_embeddings):
        raise InputError(
            f"model.kind: the tokenizer of {files.name} has {len(tokenizer):,} tokens, and the model only {known:,}."
        )


@torch.no_grad()
def _check_causal(files: ModelFiles, network: Any) -> None:
    """transformers also loads an encoder such as RoBERTa as a language model, which then sees what it is to predict."""
    tokens = torch.tensor([[3, 4], [3, 5]])
    one, other = network(input_ids=tokens, attention_mask=torch.ones_like(tokens)).logits[:, 0]
    if (one - other).norm() > 1e-5 * one.norm():
        raise InputError(
            f"model.kind: {files.name} sees the tokens that it is to predict. Name a causal language model, or set "
            "data.label to classify the texts."
        )


def _adapted(network: Any, lora: Lora, head: list[str]) -> Any:
    import peft
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL_TARGETS

    layers = [name for name, layer in network.named_modules() if getattr(layer, "weight", torch.empty(0)).ndim == 2]
    for target in lora.targets if isinstance(lora.targets, list) else ():
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            known = sorted({name.rpartition(".")[2] for name in layers})
            raise InputError(f"model.lora.targets: the model has no layer {target!r}. {suggest(target, known)}")
    config = peft.LoraConfig(
        task_type="SEQ_CLS" if head else "CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        target_modules=lora.targets or USUAL_TARGETS.get(network.config.model_type, "all-linear"),
        modules_to_save=head or None,
    )
    try:
        # It warns that it has noticed GPT-2's transposed weights.
        with warnings.catch_warnings(action="ignore"):
            adapted = peft.get_peft_model(network, config)
    except ValueError as error:
        raise InputError(f"model.lora: peft cannot adapt this model: {describe(error)}") from error
    for name, parameter in adapted.named_parameters():
        # An embedding's A starts at zero, and its B at random.
        if not lora.train_a and (".lora_A." in name or ".lora_embedding_B." in name):
            parameter.requires_grad = False
    return adapted
