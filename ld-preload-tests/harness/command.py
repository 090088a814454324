"""Provides the command-line parsing and the start-up checks that both `run.py` scripts use."""

import argparse
import importlib.util
import math
import os
import shutil
import signal
import sys
from pathlib import Path

RELEASE_BINARY = Path(__file__).resolve().parents[2] / "target/release/aliquot"


def positive(text: str) -> float:
    """Parses an argument that must be a finite number above zero."""
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return number


def executable(text: str) -> str:
    """Parses an argument that names a program, and returns the program's absolute path."""
    if (path := shutil.which(text)) is None:
        raise argparse.ArgumentTypeError(
            f"{text} is missing or not executable: run `cargo build --release`, or name another binary"
        )
    return os.path.abspath(path)


def new_parser(description: str | None) -> argparse.ArgumentParser:
    """Returns a parser that already has the option `--aliquot`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--aliquot", type=executable, default=str(RELEASE_BINARY), metavar="PATH", help="the binary to try"
    )
    return parser


def refuse_to_run_in_a_share(parser: argparse.ArgumentParser) -> None:
    """Exits with an error if aliquot already limits this process."""
    if os.environ.get("ALIQUOT_POLICY"):
        parser.error("this is inside a share, so there is no bare driver to compare with")


def is_installed(module: str) -> bool:
    """Returns whether a module can be imported, without importing it."""
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def exit_cleanly_on_signals() -> None:
    """Turns a termination signal into `SystemExit`, so that the clean-up code stops the workers.

    Each worker has its own process group. The signal would not reach it, and it would stay on the card.
    """
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
