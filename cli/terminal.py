"""Standard error: messages, log records, and text that must stay text."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import typer
from rich.console import Console
from rich.text import Text

from rlrollout.errors import RlrolloutError

console = Console(stderr=True, highlight=False, markup=False, emoji=False)

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Shows control characters instead of obeying them."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", " ")


def say(message: str, label: str = "", style: str = "") -> None:
    console.print(Text.assemble((label and f"{label}: ", style), printable(message)), soft_wrap=True)


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), "Warning" if record.levelno >= logging.WARNING else "", "yellow")


@contextmanager
def reporting_errors() -> Iterator[None]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not console.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logger, handler = logging.getLogger("rlrollout"), _LogHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    except RlrolloutError as error:
        say(str(error), "Error", "bold red")
        raise typer.Exit(error.exit_code) from None
    finally:
        logger.removeHandler(handler)
