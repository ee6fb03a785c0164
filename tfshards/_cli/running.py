"""What the command and the scripts in `tools/` share: logs, errors, signals and the summary."""

import contextlib
import dataclasses
import errno
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from tfshards._base import log
from tfshards._base.errors import Error, OptionError
from tfshards._base.words import without_secrets
from tfshards._format.dataset import Dataset
from tfshards._storage import outages
from tfshards._view.display import byte_size, printable
from tfshards._view.facts import contents, skipped_counts, training_facts

_REMEDIES = {
    errno.EMFILE: outages.TOO_MANY_FILES,
    errno.ENOSPC: "Standard output cannot be written.",
}


class _Terminated(BaseException):
    pass


@contextlib.contextmanager
def as_command() -> Iterator[None]:
    """Ends the process with a message, and no traceback, after a user's mistake or a signal."""
    log.use_only(_LogPrinter())
    # asyncio logs a traceback for each upload that a lost connection ends, and gcsfs logs one for
    # each refused request. Our own error message covers both.
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)
    signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
        sys.stdout.flush()
    except Error as error:
        print(printable(f"Error: {error}"), file=log.STDERR)
        sys.exit(2 if isinstance(error, OptionError) else 1)
    except (KeyboardInterrupt, _Terminated) as stop:
        print("Stopped. Run the same command again to go on.", file=log.STDERR)
        sys.exit(128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT))
    # The reader has gone, as with `| head`. Redirect stdout, or Python would complain when it
    # flushes at exit.
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        if error.errno not in _REMEDIES:
            raise
        print(f"Error: {error.strerror}. {_REMEDIES[error.errno]}", file=log.STDERR)
        sys.stdout = None
        sys.exit(1)
    finally:
        try:
            if sys.stderr:
                sys.stderr.flush()
        except OSError:  # Python would flush again at exit, fail, and change the exit code.
            sys.stderr = None


def _terminate(*_: Any) -> None:
    raise _Terminated


@dataclasses.dataclass
class _LogPrinter:
    """Prints log messages above the progress bar. Counts are left out if a summary will follow."""

    shows_counts: bool = True
    saw_reuse: bool = False

    def __call__(self, message: Any) -> None:
        level, text, facts = (message.record[key] for key in ("level", "message", "extra"))
        self.saw_reuse |= facts.get("reuses", False)
        if not self.shows_counts and facts.get("without_count") is not None:
            text = without_secrets(facts["without_count"])
        label = "" if level.name == "INFO" else f"{level.name.capitalize()}: "
        if text:
            from tqdm import tqdm  # Late, because most runs log nothing.

            tqdm.write(printable(label + text), file=log.STDERR)


def show(text: str) -> None:
    """Prints a result, even where the terminal's encoding lacks some of its characters."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding))


def write_and_summarize(write: Callable[[], Dataset]) -> None:
    log.use_only(printer := _LogPrinter(shows_counts=False))
    start = time.perf_counter()
    data = write()
    seconds, manifest = time.perf_counter() - start, data.manifest
    lines = [f"{without_secrets(data.path)}: {contents(manifest)}."]
    lines += [f"{label}: {text}." for label, text in training_facts(manifest).items()]
    for verb, key in [("Skipped", "skipped"), ("Found", "noted")]:
        if counts := skipped_counts(manifest, key):
            lines.append(f"{verb} {counts}.")
    # The rate would be misleadingly high for a run that reused earlier work.
    if not printer.saw_reuse:
        noun = "tokens" if manifest["kind"] == "tokens" else "records"
        rates = f"{manifest[f'num_{noun}'] / seconds:,.0f} {noun}/s"
        recipe = manifest["recipe"]
        if (size := recipe["inputs"].get("size")) and recipe["command"] != "convert":
            rates += f", {byte_size(size / seconds)}/s of input"
        lines.append(f"Took {seconds:.1f} s: {rates}.")
    show("\n".join(lines))
