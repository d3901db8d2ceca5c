"""Puts the error that Flower gives in place of an answer into words."""

from __future__ import annotations

from flwr.app import Message

from fedplat.core.errors import printable
from fedplat.flower.internals import ErrorCode


def error_text(answer: Message) -> str:
    """Why an error came in place of an answer."""
    if answer.error.code == ErrorCode.NODE_UNAVAILABLE:
        return "it went silent or lost its connection"
    return printable(answer.error.reason or "") or f"it failed with Flower's error code {answer.error.code}"
