"""What happens to a record that cannot be used."""

from tfshards._base.errors import InputError
from tfshards._inputs.skipped import Skipped


class BadRowError(Exception):
    advises_skipping = True

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(f"{problem}. {remedy}".rstrip())


def reject(error: BadRowError, place: str, bad_rows: str, skipped: Skipped, count: int = 1) -> None:
    """Raises an error, or with `bad_rows="skip"` counts the rows. `place` is that of the first."""
    if bad_rows == "fail":
        advice = " To count such rows and go on, pass --bad_rows=skip."
        raise InputError(f"{place}: {error}{advice if error.advises_skipping else ''}") from None
    skipped.add("bad_rows", count, f"{place}: {error}")
