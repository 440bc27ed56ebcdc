"""What a report says about one benchmark."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from trainmark.report.charts import Chart
from trainmark.report.formats import Table


class Card(NamedTuple):
    label: str
    headline: str
    sentences: list[str]
    is_good: bool


@dataclass(frozen=True)
class Section:
    benchmark: str
    cards: list[Card]
    comparison: list[Table]
    #: Only the page has charts, and they are slow to draw.
    draw: Callable[[], list[Chart]]
    details: list[Table]
    #: Settings and commands.
    appendix: list[Table]
    csv_rows: list[dict[str, object]]


def filled(*tables: Table) -> list[Table]:
    return [table for table in tables if table.rows]
