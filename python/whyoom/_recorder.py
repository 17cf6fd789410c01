"""Starts and ends the native recorder in a watched process."""

import functools
import os
import sys
import traceback

from whyoom import _native
from whyoom._values import Failure, Frame

# Enough for the traceback that a DataLoader worker's error carries as text.
LONGEST_MESSAGE = 16_000


def library_folders() -> list[str]:
    """Folders, besides site-packages, whose code is not the user's own."""
    folders = [os.path.dirname(os.__file__), os.path.dirname(__file__), os.path.join(sys.prefix, "bin")]
    # A build of torch from source has no installer's record beside it.
    folders += getattr(sys.modules.get("torch"), "__path__", [])
    search_path = tuple(entry for entry in sys.path if type(entry) is str)
    return [*map(printable, folders), *installed_packages(search_path)]


@functools.lru_cache(maxsize=1)
def installed_packages(search_path: tuple[str, ...]) -> list[str]:
    return _native.installed_packages([printable(entry) for entry in search_path])


def is_users_file(file: str) -> bool:
    return _native.is_users_file(printable(file), library_folders())


def start() -> None:
    """Hooks torch, which has just been imported."""
    _native.start(library_folders())


def finish() -> None:
    error = getattr(sys, "last_value", None)
    if isinstance(error, BaseException):
        note_exception(error)
    _native.finish()


def note_exception(error: BaseException) -> None:
    # Only text that is already there: `str(error)`, or an `args` of its class, could run the program's code.
    arguments = vars(BaseException)["args"].__get__(error)
    message = " ".join(part for part in arguments if type(part) is str)[-LONGEST_MESSAGE:]
    frames = [
        Frame(printable(frame.f_code.co_filename), line or 0, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    _native.note_exception(Failure(type(error).__name__, printable(message), frames))


def printable(text: str) -> str:
    return text.encode(errors="replace").decode()
