"""Pretrained models of text, from transformers, with adapters from peft.

`loading` builds one, `network` makes it an ordinary module of one tensor, and `saving` writes the result in Hugging
Face's own formats.
"""
