"""Parses an external system's score matrix from CSV, as programs and spreadsheets write it."""

import csv
import io
import logging
import math
import re
import unicodedata
from collections import Counter
from pathlib import Path

from realatm.errors import InputError

log = logging.getLogger(__name__)
Row = tuple[int, list[str]]
"""A line number, and that line's cells without trailing empty ones."""
MAX_PREAMBLE_ROWS = 100
DELIMITER_SAMPLE_CHARACTERS = 100_000
MISSING_VALUE_PATTERN = re.compile(r"|nan?|n/a|null|none|-+|#.*", re.IGNORECASE)
EXPECTED_LAYOUT = "the header lists the gallery's identities, and each row starts with its probe's identity"


def normalize_name(name: str) -> str:
    """Return a key that ignores letter case, Unicode normalization and whitespace variants."""
    return " ".join(unicodedata.normalize("NFKC", unicodedata.normalize("NFKD", name).casefold()).split())


class IdentityIndex:
    """Finds identities by name. An exact match has priority, so ``aB`` and ``Ab`` can be two identities."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self._indices: dict[str, list[int]] = {}
        for index, name in enumerate(names):
            self._indices.setdefault(normalize_name(name), []).append(index)

    def find_index(self, name: str, location: str) -> int | None:
        """Return the index of ``name``, or None if absent. ``location`` prefixes the error for an ambiguous name."""
        matches = self._indices.get(normalize_name(name), [])
        nfc_name = unicodedata.normalize("NFC", name)
        matches = [index for index in matches if unicodedata.normalize("NFC", self.names[index]) == nfc_name] or matches
        if len(matches) > 1:
            candidates = " and ".join(repr(self.names[index]) for index in matches)
            raise InputError(f"{location}: {name!r} matches both {candidates}; use distinct identity names")
        return matches[0] if matches else None


def _split_rows(text: str, delimiter: str) -> list[Row]:
    """Return the non-empty rows of the CSV ``text``, with whitespace stripped from each cell."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = []
    for raw_cells in reader:
        cells = [cell.strip() for cell in raw_cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append((reader.line_num, cells))
    return rows


def _parse_score(cell: str, delimiter: str) -> float:
    """Return the number in ``cell``, or NaN. If ``delimiter`` is a semicolon, decimal commas are accepted."""
    try:
        return float((cell.replace(",", ".") if delimiter == ";" else cell).replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return math.nan


def _detect_delimiter(text: str) -> str:
    """Return the delimiter of Excel's ``sep=`` line, or else the one that yields the most numeric cells."""
    if declaration := re.match(r'"?sep=([^"\w\n])"?$', text, re.IGNORECASE | re.MULTILINE):
        return declaration[1]

    def count_numeric_cells(delimiter: str) -> int:
        rows = _split_rows(text[:DELIMITER_SAMPLE_CHARACTERS], delimiter)
        return sum(not math.isnan(_parse_score(cell, delimiter)) for _, cells in rows for cell in cells[1:])

    return max(";\t,", key=count_numeric_cells)


def _move_probe_column_first(rows: list[Row], delimiter: str) -> list[Row]:
    """Return ``rows`` with the last column first, if that column names the probes and the first column is numeric."""
    first_cell, last_cell = rows[-1][1][0], rows[-1][1][-1]
    if math.isnan(_parse_score(first_cell, delimiter)) or not math.isnan(_parse_score(last_cell, delimiter)):
        return rows
    names = {normalize_name(cell) for _, cells in rows[: MAX_PREAMBLE_ROWS + 1] for cell in cells[:-1]}
    if normalize_name(last_cell) not in names or MISSING_VALUE_PATTERN.fullmatch(last_cell):
        return rows
    return [(line_number, [cells[-1], *cells[:-1]]) for line_number, cells in rows]


def _find_header_index(rows: list[Row], delimiter: str) -> int:
    """Return the index of the header, the first row that names the most probes. Other rows may precede the header."""
    probe_counts = Counter(normalize_name(cells[0]) for _, cells in rows if cells[0])

    def rank_row(index: int) -> tuple[bool, bool, int]:
        """Return the sort key: has several names, names a probe after a text label, number of probes named."""
        label, *cells = rows[index][1]
        names = [normalize_name(cell) for cell in cells if cell]
        match_count = sum(probe_counts[name] for name in set(names))
        # If identities are numbers, a row of integer scores can name probes too, but it starts with a number.
        return len(names) > 1, match_count > 0 and math.isnan(_parse_score(label, delimiter)), match_count

    return max(range(min(len(rows), MAX_PREAMBLE_ROWS + 1)), key=rank_row)


def _find_score_columns(path: Path, header: list[str], rows: list[Row], delimiter: str) -> list[int]:
    """Return the indices of the gallery's columns. A column of text that names no probe is an annotation."""
    probe_names = {normalize_name(cells[0]) for _, cells in rows}
    columns = []
    for column, name in enumerate(header[1:], 1):
        values = [cells[column] for _, cells in rows if column < len(cells) and cells[column]]
        has_numbers = not all(math.isnan(_parse_score(value, delimiter)) for value in values)
        has_only_missing_values = all(map(MISSING_VALUE_PATTERN.fullmatch, values))
        if has_numbers or (name and (has_only_missing_values or normalize_name(name) in probe_names)):
            columns.append(column)
    if len(columns) < 2:  # so that the error names the first cell that is not a number
        return list(range(1, len(header)))
    for column, name in enumerate(header[1:], 1):
        if name and column not in columns:
            log.warning("%s: ignoring the column %r, which contains text and no scores", path, name)
    return columns


def parse_score_file(path: Path) -> tuple[list[list[float]], list[int]]:
    """Return the scores ``(probe_count, identity_count)``, and the column index of each probe's true identity."""
    try:
        text = path.read_text("utf-8-sig")
        rows = _split_rows(text, delimiter := _detect_delimiter(text))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from error
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV ({error}); check for an unclosed quotation mark") from error
    if not rows:
        raise InputError(f"{path} is empty; export it again")
    rows = _move_probe_column_first(rows, delimiter)
    header_index = _find_header_index(rows, delimiter)
    preamble, (header_line, header), rows = rows[:header_index], rows[header_index], rows[header_index + 1 :]
    if not rows:
        raise InputError(f"{path} has no rows of scores below its header on line {header_line}")
    columns = _find_score_columns(path, header, rows, delimiter)
    names = [header[column] for column in columns]
    if len(names) < 2 or not all(names) or len(set(names)) < len(names):
        raise InputError(
            f"{path}, line {header_line}: the header needs a label, then a distinct identity for each of at least two "
            f"columns of numbers, separated by commas, semicolons or tabs, but its identities are {names[:10]}"
        )
    gallery = IdentityIndex(names)
    for line_number, cells in preamble:
        if len(cells) == len(header) and gallery.find_index(cells[0], str(path)) is not None:
            raise InputError(f"{path}, line {line_number} has scores above the header on line {header_line}; move it")
    scores, true_indices = [], []
    for line_number, cells in rows:
        location = f"{path}, line {line_number}"
        if (true_index := gallery.find_index(cells[0], location)) is None:
            raise InputError(f"{location}: {cells[0]!r} is not an identity on line {header_line}; {EXPECTED_LAYOUT}")
        if len(cells) > len(header):
            raise InputError(f"{location} has {len(cells)} cells, but the header has {len(header)}; {EXPECTED_LAYOUT}")
        cells += [""] * (len(header) - len(cells))
        scores.append([_parse_score(cells[column], delimiter) for column in columns])
        for column, score in zip(columns, scores[-1], strict=True):
            if math.isnan(score):
                cause = f"the score for {header[column]!r} is {cells[column]!r}"
                raise InputError(f"{location}: {cause}; write a number such as 0.83")
        true_indices.append(true_index)
    return scores, true_indices
