"""Tables of measurements, rendered as aligned text, CSV or LaTeX."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from thinkomni.utils.csv_cells import escape_printable_cell
from thinkomni.utils.files import write_text_atomically
from thinkomni.utils.outputs import OutputFormat
from thinkomni.utils.printable import escape_unprintable

_LATEX_COMMENT = r"% Written by thinkomni. Requires \usepackage{booktabs}."
LATEX_TABLE = OutputFormat.from_header("a LaTeX table of results", re.escape(_LATEX_COMMENT))

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


@dataclass(frozen=True)
class Estimate:
    """A value with its confidence interval. CSV gives the bounds their own columns, `NAME_low` and `NAME_high`."""

    value: float | None
    interval: Sequence[float] | None = None
    decimals: int = 2

    def format_text(self) -> str:
        if self.value is None:
            return "-"
        bounds = ", ".join(f"{bound:.{self.decimals - 1}f}" for bound in self.interval or ())
        return f"{self.value:6.{self.decimals}f}" + (f" [{bounds}]" if bounds else "")


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    def format_text(self) -> str:
        cells = [list(map(format_cell, row)) for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)

    def format_csv(self) -> str:
        columns: list[list[object]] = []
        for index, name in enumerate(self.header):
            cells = [row[index] for row in self.rows]
            columns.append([name, *(cell.value if isinstance(cell, Estimate) else cell for cell in cells)])
            if any(isinstance(cell, Estimate) for cell in cells):
                intervals = [getattr(cell, "interval", None) or (None, None) for cell in cells]
                columns += map(list, zip((f"{name}_low", f"{name}_high"), *intervals, strict=True))
        buffer = io.StringIO()
        rows = (map(escape_printable_cell, row) for row in zip(*columns, strict=True))
        csv.writer(buffer, lineterminator="\n").writerows(rows)
        return buffer.getvalue()

    def format_latex(self) -> str:
        """Return a `tabular` environment, for `\\input` inside a `table`."""
        is_text = [any(isinstance(row[index], str) for row in self.rows) for index in range(len(self.header))]
        alignment = "".join("l" if value else "r" for value in is_text)
        header, *rows = (
            " & ".join(format_cell(cell).strip().translate(_LATEX_ESCAPES) for cell in row) + r" \\"
            for row in (self.header, *self.rows)
        )
        # The previous line's command would take a leading "[" or "*" as its argument.
        header, *rows = (re.sub(r"^(?=[\[*])", "{}", line) for line in (header, *rows))
        lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
        return "\n".join([_LATEX_COMMENT, *lines, r"\end{tabular}", ""])

    def write_files(self, output_directory: Path, name: str) -> None:
        """Write `NAME.csv` and `NAME.tex`."""
        write_text_atomically(output_directory / f"{name}.csv", self.format_csv())
        write_text_atomically(output_directory / f"{name}.tex", self.format_latex())


def get_table_formats(name: str, description: str, first_columns: str) -> dict[str, OutputFormat]:
    """Return the formats of the files of `Table.write_files`. The CSV header starts with `first_columns`."""
    return {f"{name}.csv": OutputFormat.from_header(description, re.escape(first_columns)), f"{name}.tex": LATEX_TABLE}


def format_cell(cell: object) -> str:
    if isinstance(cell, Estimate):
        return cell.format_text()
    return "-" if cell is None else f"{cell:g}" if isinstance(cell, float) else escape_unprintable(str(cell))
