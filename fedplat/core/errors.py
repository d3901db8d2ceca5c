"""The errors that users see. Each message names the cause and, where there is one, the fix."""

from __future__ import annotations

import difflib
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

NOT_FINITE = "its update is not finite"


class FedplatError(Exception):
    """Base of every error that fedplat raises on purpose."""


class InputError(FedplatError, ValueError):
    """A setting, file or argument cannot be used. Nothing was trained. Exit status 2."""


class JobRefused(InputError):
    """A site does not accept a server's job. The text says nothing of the site's data, so both are told it."""


class RuleBroken(JobRefused):
    """A job goes against a rule of a site's file. `rule` is its dotted key there."""

    def __init__(self, rule: str, reason: str) -> None:
        super().__init__(f"{rule}: {reason}")
        self.rule, self.reason = rule, reason


class UnreadableFile(InputError):
    """The system could not open or read a file. The text quotes nothing of its content."""


class UnknownFormat(InputError):
    """A file states a format that this release does not read."""


class RunError(FedplatError, RuntimeError):
    """A run started and could not go on. Exit status 1."""


class DivergedError(RunError):
    """Training left the finite numbers. The run folder holds the rounds up to that point."""


class MessageError(FedplatError):
    """What another machine sent cannot be used. The text completes "the message was refused, since ..."."""


class OutOfRange(MessageError):
    """A well-formed reply whose numbers are too large, as they are when training diverges."""


class Withdrawn(Exception):
    """The server no longer wants the task."""


def suggest(found: str, known: Iterable[str]) -> str:
    """Say which of the `known` names was probably meant, and list them all."""
    names = list(known)
    if not names:
        return "There are none to choose from."
    nearest = difflib.get_close_matches(found.strip().lower(), names, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Choose from: {', '.join(names)}."


def describe(error: BaseException) -> str:
    """Put a foreign exception on one line, with the last place in the user's own code that it passed."""
    lines = str(error).strip().splitlines()
    text = type(error).__name__ + (f": {lines[0]}" if lines else "")
    package = str(Path(__file__).parents[1])
    libraries = (package, sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")
    scripts = sysconfig.get_path("scripts")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith((*libraries, scripts)):
            return f"{text} ({frame.filename}, line {frame.lineno})"
    return text


def for_the_server(error: BaseException) -> str:
    """What a site tells of an error. Its text may hold a cell or a path, so only its kind leaves."""
    if isinstance(error, MessageError | JobRefused):
        return str(error)
    kind = "its data or model cannot be used" if isinstance(error, InputError) else f"it raised {type(error).__name__}"
    return f"{kind}. Its own log has the cause"


def printable(text: str, most: int = 300) -> str:
    """Text from another machine, made safe for one line of a terminal."""
    line = "".join(c if c.isprintable() else " " for c in text[: 4 * most])
    line = " ".join(line.split())
    return line if len(line) <= most else f"{line[: most - 3]}..."


def is_out_of_memory(error: Exception) -> bool:
    signs = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")
    is_named = type(error).__name__ == "OutOfMemoryError" or isinstance(error, MemoryError)
    return is_named or any(sign in str(error) for sign in signs)


def unreadable(path: object, error: OSError) -> UnreadableFile:
    return UnreadableFile(f"cannot read {path}: {error.strerror or error}.")
