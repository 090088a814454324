"""Prints the results, as Markdown tables or as lines of JSON.

Each row is printed as soon as it is known, so that a run that is cut short still leaves its results.
"""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from models.bench import Card
from models.goals import Verdict
from models.tenants import ALIQUOT, Limiter

Value = str | float | None | list[str] | list[int] | list[float]

SIMULATED = (
    "Every figure here is simulated: simple kernels ran on the simulator in place of the models. "
    "This run only rehearses the benchmark, and says nothing about a real card."
)


@dataclass(frozen=True)
class Table:
    """Describes one section's table. `name` is the section's name in `--only` and in JSON."""

    name: str
    title: str
    goal: str
    columns: Mapping[str, str]
    """Maps each key of a row's values to the heading of its column."""
    decimals: int = 1


@dataclass(frozen=True)
class Row:
    """Holds one limiter's result in one case. `reason` explains a skip or an error."""

    limiter: Limiter
    verdict: Verdict
    values: Mapping[str, Value] = field(default_factory=dict)
    reason: str | None = None


class Report:
    """Prints rows, and remembers them for the summary."""

    def __init__(self, card: Card, is_simulated: bool, as_json: bool) -> None:
        self.card, self.is_simulated, self.as_json = card, is_simulated, as_json
        self.rows: list[Row] = []

    def begin(self, version: str, is_traced: bool) -> None:
        facts = {"aliquot": version, "card": self.card.name, "driver": self.card.driver, "traced": is_traced}
        lines = [f"# Models on {self.card.name}, driver {self.card.driver}, with {version}"]
        if self.is_simulated:
            lines += ["", SIMULATED]
        if is_traced:
            lines += ["", "aliquot's workers are writing traces, and their step times include that."]
        self._print({"kind": "start", **facts}, lines)

    def begin_table(self, table: Table) -> None:
        if not self.as_json:
            headings = ["Limiter", *table.columns.values(), "Verdict"]
            title = f"## {table.title}{' (simulated)' if self.is_simulated else ''}"
            self._print(
                {}, ["", title, "", table.goal, "", table_line(headings), table_line(["---"] * len(headings))]
            )

    def add(self, table: Table, row: Row) -> None:
        self.rows.append(row)
        values = {key: row.values.get(key) for key in table.columns}
        verdict = ": ".join(filter(None, [row.verdict.value, row.reason]))
        cells = [
            row.limiter.name,
            *(format_cell(value, table.decimals) for value in values.values()),
            verdict,
        ]
        record = {"kind": "row", "section": table.name, "limiter": row.limiter.name, **values}
        self._print({**record, "verdict": row.verdict.value, "reason": row.reason}, [table_line(cells)])

    def end(self, seconds: float, is_complete: bool) -> bool:
        """Prints the summary, and returns whether aliquot passed. Other limiters' rows do not count."""
        own = Counter(row.verdict for row in self.rows if row.limiter == ALIQUOT)
        has_failed = (
            own[Verdict.MISSED] or own[Verdict.ERROR] or not (own[Verdict.MET] or own[Verdict.UNCLEAR])
        )
        has_passed = is_complete and not has_failed
        counts = {verdict.value: own[verdict] for verdict in Verdict if verdict != Verdict.REFERENCE}
        summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        lines = ["", f"In {seconds:.0f} s, aliquot's {'simulated ' * self.is_simulated}rows: {summary}."]
        if not is_complete:
            lines.append("The deadline came before the last row.")
        facts = {"seconds": round(seconds, 1), "complete": is_complete, "passed": has_passed}
        self._print({"kind": "end", **facts, **counts}, lines)
        return has_passed

    def _print(self, record: Mapping[str, object], lines: list[str]) -> None:
        text = json.dumps({**record, "simulated": self.is_simulated}) if self.as_json else "\n".join(lines)
        print(text, flush=True)


def format_cell(value: Value, decimals: int) -> str:
    if isinstance(value, list):
        return ", ".join(format_cell(item, decimals) for item in value)
    if isinstance(value, float):
        return f"{value:.{decimals}f}"
    return "" if value is None else str(value)


def table_line(cells: list[str]) -> str:
    return "| " + " | ".join(text.replace("|", "\\|") for text in cells) + " |"
