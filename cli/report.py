"""Messages on standard error: status lines, progress bars, failures and skipped inputs."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


class Report:
    """Prints each failure and each skipped input as it occurs, and counts them."""

    def __init__(self) -> None:
        self.failure_count = 0
        self.skipped_count = 0

    def add_failure(self, message: str) -> None:
        self.failure_count += 1
        print_status(f"error: {message}")

    def add_skipped(self, message: str, count: int = 1) -> None:
        self.skipped_count += count
        print_status(f"skipped: {message}")


def print_status(message: str) -> None:
    """Write one line to standard error, above any progress bar."""
    tqdm.write(escape_control_characters(message), file=sys.stderr)


def create_progress_bar(
    title: str, total: int, items: Iterable[Any] | None = None, unit: str = "image"
) -> "tqdm[Any]":
    """Return a progress bar, which is shown if `total` is at least 2."""
    return tqdm(items, desc=title, total=total, unit=unit, disable=total < 2)


def escape_control_characters(text: str) -> str:
    """Return `text` with unprintable characters escaped, so that no terminal interprets them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
