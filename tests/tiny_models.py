"""Models of transformers with a few thousand random weights, saved with a tokenizer as a pretrained one is."""

import csv
import random
from pathlib import Path

import torch

GOOD, BAD, OTHER = ["good", "great", "fine"], ["bad", "awful", "poor"], ["the", "a", "film", "book", "was", "very"]
_MARKS = {"pad_token": "[PAD]", "unk_token": "[UNK]", "bos_token": "[BOS]", "eos_token": "[EOS]"}
_WORDS = [*_MARKS.values(), *GOOD, *BAD, *OTHER]


def save_model(folder, is_causal=False, seed=0, words=_WORDS):
    """A BERT with no head, or a GPT-2. Neither has dropout."""
    import tokenizers
    import transformers

    plain = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if not is_causal:
        plain.post_processor = tokenizers.processors.TemplateProcessing("[BOS] $A", special_tokens=[("[BOS]", 2)])
    # As GPT-2's own, that tokenizer has nothing to pad with.
    marks = {role: mark for role, mark in _MARKS.items() if not (is_causal and role == "pad_token")}
    transformers.PreTrainedTokenizerFast(tokenizer_object=plain, **marks).save_pretrained(folder)
    sizes = {"vocab_size": len(words), "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"max_position_embeddings": 128, "initializer_range": 0.3}
    torch.manual_seed(seed)
    if is_causal:
        still = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **still, bos_token_id=2, eos_token_id=3))
    else:
        still = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), 0.0)
        model = transformers.BertModel(transformers.BertConfig(**sizes, **still, intermediate_size=32))
    model.save_pretrained(folder)
    return Path(folder)


def reviews(count, seed):
    """Texts of unequal length, and for each whether it is good."""
    rng = random.Random(seed)
    labels = [number % 2 for number in range(count)]
    texts = [" ".join([*rng.choices(OTHER, k=rng.randint(0, 5)), rng.choice((BAD, GOOD)[label])]) for label in labels]
    return texts, labels


def write_reviews(path, clients):
    """`clients` has each one's texts and labels."""
    with Path(path).open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["shop", "text", "mood"])
        for number, own in enumerate(clients):
            writer.writerows((f"shop-{number}", text, ("bad", "good")[label]) for text, label in zip(*own, strict=True))
    return str(path)
