"""Implements the worker's side of the protocol that `workers.py` uses.

Each line of input is a call in JSON. The worker answers it with one marked line of output.
"""

import json
import sys
import traceback
from collections.abc import Callable

# An answer starts with this mark, because frameworks and limiters also print to standard output.
MARK = "@answer "


def describe(error: Exception) -> str:
    """Returns an error's type and the start of its message, short enough for a table."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def serve(*functions: Callable[..., object]) -> None:
    """Answers calls to `functions`, by their names, until standard input is closed."""
    by_name = {function.__name__: function for function in functions}
    for line in sys.stdin:
        name, arguments = json.loads(line)
        try:
            answer = {"value": by_name[name](**arguments)}
        except Exception as error:  # noqa: BLE001 - The parent reports the error in its table.
            traceback.print_exc()
            answer = {"error": describe(error)}
        print(f"{MARK}{json.dumps(answer)}", flush=True)
