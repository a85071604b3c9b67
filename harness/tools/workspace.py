"""A folder whose files can be read and changed, and which no path may leave."""

import os
import secrets
import stat
import threading
from collections.abc import Callable
from pathlib import Path
from weakref import WeakValueDictionary

from perdure import system
from perdure.agent.definitions.context import Context
from perdure.storage.errors import PerdureError
from perdure.storage.sqlite.file import belongs_to_a_store

_locks: WeakValueDictionary[Path, threading.Lock] = WeakValueDictionary()
_locks_guard = threading.Lock()

Root = str | os.PathLike[str] | Callable[[Context], str | os.PathLike[str]]


class FileRefused(PerdureError):
    """A file can't be used as asked. Nothing was changed."""


class Workspace:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(root).expanduser().resolve()
        if not self.root.is_dir():
            raise FileRefused(f"{root} is not a folder. Give an existing folder for the tools to work in.")

    def locate(self, path: str) -> Path:
        """Where a path leads once its links are followed."""
        if "\0" in path:
            raise FileRefused("A path can't hold a NUL character.")
        place = self.root / os.path.expanduser(path)
        # On Windows, even a look at another drive may contact another machine, with the user's credentials.
        if place.drive.lower() == self.root.drive.lower():
            place = Path(os.path.realpath(place))
        if not place.is_relative_to(self.root):
            raise FileRefused(f"{path} is outside {self.root}. Use a path inside that folder.")
        if belongs_to_a_store(place):
            raise FileRefused(f"{path} is part of a Perdure store, which these tools leave alone. Use another file.")
        return place

    def existing(self, path: str) -> Path:
        place = self.locate(path)
        if not place.exists():
            raise FileRefused(f"{path} does not exist. Use list to see what does.")
        return place

    def file(self, path: str) -> Path:
        place = self.existing(path)
        # Opening a pipe or a device could block for ever.
        if not place.is_file():
            raise FileRefused(f"{path} is {'a folder' if place.is_dir() else 'not a regular file'}. Name a file.")
        return place

    def lock(self, place: Path) -> threading.Lock:
        with _locks_guard:
            return _locks.setdefault(place, threading.Lock())


def workspaces(root: Root) -> Callable[[Context], Workspace]:
    """What finds a call's workspace. A fixed folder is checked at once."""
    if callable(root):
        return lambda ctx: Workspace(root(ctx))
    fixed = Workspace(root)
    return lambda ctx: fixed


def write_atomically(file: Path, data: bytes) -> str:
    """Replace a file, keeping its permissions. A reader, or a crash, finds the old bytes or the new.

    If this raises, the file is as it was. It returns a warning to add to the result, which is usually empty.
    """
    mode = stat.S_IMODE(file.stat().st_mode) if file.exists() else None
    # A rename asks only the folder's permission.
    if mode is not None and not os.access(file, os.W_OK):
        raise FileRefused(f"{file.name} is read-only.")
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".perdure-{secrets.token_hex(6)}.tmp")
    try:
        with draft.open("xb") as stream:
            if mode is not None:
                draft.chmod(mode)
            stream.write(data)
            stream.flush()
            system.sync_descriptor(stream.fileno())
        system.replace(draft, file)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    # The result will say that the file is written, and must still be true after a power cut.
    try:
        system.sync(file.parent)
    except OSError as error:
        # An error would have the model make the change again.
        return f" A power cut could undo that, since its folder can't be synced ({error.strerror})."
    return ""
