"""Writing a file so that it is either complete or absent."""

import os
import re
import secrets
import time
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path

# On Windows, virus scanners and indexers briefly hold new files open, which blocks a rename.
RETRY_DELAYS_SECONDS = (0.02, 0.05, 0.1, 0.25, 0.5, 1, 2)
_PARTIAL_NAME = re.compile(r"\.partial-(?:(?P<pid>\d{1,9})-)?[0-9a-f]+(\.\w+)?")

_cleaned_directories: set[Path] = set()
_active_names: set[str] = set()


@contextmanager
def write_atomically(path: str | Path) -> Generator[Path]:
    """Yield a temporary path that is renamed to `path` on success and removed on failure.

    It is hidden, in the same directory, and has the same suffix, by which writers select a format.
    Missing directories are created, and the first write to each calls `remove_partial_files`.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.parent.absolute() not in _cleaned_directories:
        remove_partial_files(path.parent)
    temporary = path.with_name(f".partial-{os.getpid()}-{secrets.token_hex(6)}{path.suffix}")
    _active_names.add(temporary.name)
    try:
        yield temporary
        for delay in RETRY_DELAYS_SECONDS:
            with suppress(PermissionError):
                return _commit_file(temporary, path)
            time.sleep(delay)
        _commit_file(temporary, path)
    finally:
        _active_names.remove(temporary.name)
        temporary.unlink(missing_ok=True)


def remove_partial_files(directory: Path) -> None:
    """Remove the temporary files that killed processes left in `directory`."""
    _cleaned_directories.add(directory.absolute())
    for path in directory.glob(".partial-*"):
        match = _PARTIAL_NAME.fullmatch(path.name)
        if match and path.name not in _active_names and not _is_other_process(match["pid"]):
            with suppress(OSError):
                path.unlink()


def _commit_file(temporary: Path, path: Path) -> None:
    # Without fsync, a power failure can leave the new name on an empty file.
    with temporary.open("rb+") as file:
        os.fsync(file.fileno())
    temporary.replace(path)


def _is_other_process(pid: str | None) -> bool:
    # Windows has no signal 0, but refuses to delete a file that another process is writing.
    if pid is None or int(pid) == os.getpid() or os.name == "nt":
        return False
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
