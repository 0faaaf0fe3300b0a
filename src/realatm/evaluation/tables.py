"""Formats tables for the terminal, Markdown, LaTeX and CSV, escaping user-supplied names in each format."""

import csv
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

OUTPUT_FILES = ("table.md", "table.tex")
DIRECTION_ARROWS = "↑↓"
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # the preceding \\ would parse these as its arguments
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "↑": r"$\uparrow$", "↓": r"$\downarrow$"}
)


def _sanitize_text(cell: object) -> str:
    """Return ``cell`` as text, with ``?`` for each non-printable character other than a newline."""
    return "".join(character if character.isprintable() or character == "\n" else "?" for character in str(cell))


def _format_single_line(cell: object) -> str:
    return _sanitize_text(cell).replace("\n", " ")


def _escape_markdown(cell: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", _format_single_line(cell))


def _escape_latex(cell: object) -> str:
    return _format_single_line(cell).translate(LATEX_ESCAPES)


def _format_latex_value(cell: object) -> str:
    """Return a numeric cell as LaTeX, with the interval on its second line stacked below in a smaller font."""
    value, _, interval = (_escape_latex(part).replace("-", "$-$") for part in str(cell).partition("\n"))
    return rf"\shortstack[r]{{{value}\\\scriptsize {interval}}}" if interval else value


@dataclass(frozen=True)
class Table:
    """A results table. Each row is a label followed by numeric cells, which may have an interval on a second line."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    notes: Sequence[str] = ()

    def print_table(self) -> None:
        """Print the table and its notes to standard output."""
        # The encoding may lack characters of a label. The command line wraps stdout, so its type is not checked.
        if hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(errors="replace")
        console = Console() if Console().is_terminal else Console(width=200)
        table = rich.table.Table(title=Text(_sanitize_text(self.title)), title_justify="left", box=rich.box.SIMPLE_HEAD)
        for name in self.header:
            heading = name.rstrip(f" {DIRECTION_ARROWS}") if console.options.ascii_only else name
            table.add_column(Text(_sanitize_text(heading)), overflow="fold")
        for row in self.rows:
            table.add_row(*(Text(_sanitize_text(cell)) for cell in row))
        console.print(table)
        for note in self.notes:
            print(_format_single_line(note))

    def format_markdown(self) -> str:
        """Return the title, the table and the notes as Markdown."""
        rows = [
            map(_escape_markdown, self.header),
            [":--", *["--:"] * (len(self.header) - 1)],
            *([_escape_markdown(label), *map(_format_single_line, values)] for label, *values in self.rows),
        ]
        body = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        return "\n\n".join([_escape_markdown(self.title), body, *map(_escape_markdown, self.notes)]) + "\n"

    def format_latex(self) -> str:
        """Return a booktabs ``tabular`` environment, preceded by the title and the notes as comments."""
        lines = [
            *(f"% {_format_single_line(line)}" for line in (self.title, *self.notes, r"Needs \usepackage{booktabs}.")),
            rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}",
            r"\toprule",
            " & ".join(map(_escape_latex, self.header)) + r" \\",
            r"\midrule",
            *(
                " & ".join([_escape_latex(label), *map(_format_latex_value, values)]) + r" \\"
                for label, *values in self.rows
            ),
            r"\bottomrule",
            r"\end{tabular}",
        ]
        return "\n".join(lines) + "\n"

    def write_files(self, output_directory: Path) -> None:
        """Write ``table.md`` and ``table.tex`` into ``output_directory``."""
        for name, text in zip(OUTPUT_FILES, (self.format_markdown(), self.format_latex()), strict=True):
            (output_directory / name).write_text(text, "utf-8")


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Write ``rows`` as UTF-8 CSV. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""

    def escape_formula(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        csv.writer(file).writerows([escape_formula(cell) for cell in row] for row in rows)
