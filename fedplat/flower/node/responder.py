"""What a node needs of whatever answers its messages."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from pathlib import Path

from flwr.app import Error

from fedplat.core.errors import InputError
from fedplat.flower.protocol.content import Body, Message


class Responder(ABC):
    noun = "client"
    #: The largest payload that it takes.
    most_bytes = 2**36

    def __init__(self, number: int, spool: Path) -> None:
        """Large messages lie in the folder `spool`."""
        self.client, self.spool = number, spool
        #: True once it has no more to do, or the reason that it cannot take part.
        self.ending: bool | InputError | None = None
        self.is_connected = False

    @abstractmethod
    def answer(self, message: Message, began_s: float, withdrawn: threading.Event) -> Body:
        """Whatever goes wrong becomes an error. Only a withdrawn task has no answer, and raises `Withdrawn`."""

    def decline(self, message: Message, error: Error) -> Error:
        """The answer to a message whose content could not be fetched."""
        return error

    @property
    def is_stopping(self) -> bool:
        """Whether it has been asked to stop, whatever it is doing."""
        return False

    def news(self) -> str:
        """A word that changes when the server should ask it something anew. Another thread asks for it."""
        return ""
