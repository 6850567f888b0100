"""Reading the user's tables: CSV as any spreadsheet saves it, JSON Lines, or a JSON list."""

import codecs
import csv
import io
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, warning
from trainbench.report.terminal import print_finding

MAX_BYTES = 2**30
MAX_ROWS = 2_000_000
MAX_LISTED = 30
MAX_HEADER_LINE = 30  # the header must be within this many lines from the top
DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # never occurs in text, so it reads a line as a single column
CURRENCY = re.compile(r"[$€£¥₹]|^[A-Z]{3}|[A-Z]{3}$")
CURRENCY_SIGNS = {"USD": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "INR": "₹"}
DECORATION = re.compile(rf"[\s'\u2019]|{CURRENCY.pattern}")  # includes thousands separators
PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,250 may mean 1250 or 1.25
GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?")

Columns = Mapping[str, Sequence[str]]  # the accepted aliases of each column name
Report = Callable[[Finding], None]  # receives a finding about each unused row or column


@dataclass(frozen=True)
class Table:
    path: Path
    lines: list[int]  # the line number of each row
    rows: list[dict[str, Any]]  # the cells that are not empty, by our column names
    point_is_decimal: bool  # True except in semicolon-separated CSV, where 1.250 may mean 1250
    headers: dict[str, str | None]  # our name, if any, for each of the file's non-empty columns
    report: Report

    def has(self, column: str) -> bool:
        return any(column in row for row in self.rows)

    def has_header(self, name: str) -> bool:
        """Whether the file has a column of this name, used or not."""
        return _key(name) in map(_key, self.headers)

    def refuse(self, index: int, problem: str) -> NoReturn:
        raise BadInput(f"{self.path}, line {self.lines[index]}: {problem}.")

    def note(self, code: str, message: str) -> None:
        self.report(Finding(level="note", code=code, message=message, file=str(self.path)))

    def report_unused(self, used: Collection[str]) -> None:
        if unused := [name for name, column in self.headers.items() if column not in used]:
            self.note("unused_columns", f"These columns are not used: {_listed(unused)}.")

    def without(self, indices: Collection[int], reason: str) -> "Table":
        """Drop these rows with a warning. `reason` continues the sentence "Rows that ..."."""
        if not (dropped := set(indices)):
            return self
        if len(dropped) == len(self.rows):
            raise BadInput(f"{self.path} has only rows that {reason}.")
        lines = _listed([str(self.lines[index]) for index in sorted(dropped)])
        message = (
            f"Rows that {reason} are left out: {len(dropped):,} of {len(self.rows):,} "
            f"(line {lines})."
        )
        self.report(warning("rows_left_out", message, str(self.path)))
        kept = [index for index in range(len(self.rows)) if index not in dropped]
        return replace(
            self, lines=[self.lines[at] for at in kept], rows=[self.rows[at] for at in kept]
        )

    def require(self, column: str) -> None:
        for index, row in enumerate(self.rows):
            if column not in row:
                self.refuse_empty(index, [column])

    def refuse_empty(self, index: int, columns: Sequence[str]) -> NoReturn:
        """Name the first of these columns that the file has, as the file spells it."""
        names = (name for name, column in self.headers.items() if column in columns)
        self.refuse(index, f"{next(names, columns[0])} is empty. Fill it in, or remove the row")

    def texts(self, column: str) -> list[str]:
        return [str(row.get(column, "")).replace("\xa0", " ").strip() for row in self.rows]

    def numbers(self, column: str, *, whole: bool = False) -> list[float | None]:
        """Parse non-negative numbers. The other cells decide if 1,250 means 1250 or 1.25."""
        currencies = {sign for text in self.texts(column) for sign in CURRENCY.findall(text)}
        if len({CURRENCY_SIGNS.get(sign, sign) for sign in currencies}) > 1:
            raise BadInput(
                f"{self.path} mixes {' and '.join(sorted(currencies))} in {column}. Use one."
            )
        cells = [DECORATION.sub("", text) for text in self.texts(column)]
        decimal_marks = {mark for cell in cells if (mark := _decimal_mark(cell.rstrip("%")))}
        numbers: list[float | None] = []
        for index, cell in enumerate(cells):
            if column not in self.rows[index]:
                numbers.append(None)
                continue
            digits = cell.removesuffix("%")
            shown = f"{column} is {str(self.rows[index][column])[:40]!r}"
            mark = _decimal_mark(digits) or "."
            if AMBIGUOUS.fullmatch(digits):
                if len(decimal_marks) == 1:
                    mark = next(iter(decimal_marks))
                elif whole:
                    mark = "," if "." in digits else "."
                elif "," in digits or not self.point_is_decimal:
                    self.refuse(index, f"{shown}, which can be read two ways. Add a decimal place")
            if mark == ",":
                digits = digits.translate(str.maketrans(",.", ".,"))
            digits = digits.replace(",", "") if GROUPED.fullmatch(digits) else digits
            number = float(digits) if PLAIN.fullmatch(digits) else math.nan
            number /= 100 if cell.endswith("%") else 1
            if not 0 <= number < math.inf or (whole and not number.is_integer()):
                kind = "whole number" if whole else "number"
                self.refuse(index, f"{shown}, and not a {kind} of 0 or more")
            numbers.append(number)
        return numbers


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MAX_LISTED:,} more" if len(names) > MAX_LISTED else ""
    return ", ".join(name[:40] for name in names[:MAX_LISTED]) + more


def _decimal_mark(cell: str) -> str | None:
    """Return the decimal separator that this cell must be using, or None if it is ambiguous."""
    marks = re.findall(r"[.,]", cell)
    if not marks or AMBIGUOUS.fullmatch(cell):
        return None
    if marks.count(marks[-1]) > 1:
        return "," if marks[-1] == "." else "."
    return str(marks[-1])


def read_table(
    path: Path, columns: Columns, one_of: Collection[str], report: Report = print_finding
) -> Table:
    """Read these columns from a table. The file must have at least one of the columns `one_of`.

    The caller should call `report_unused` once it knows which columns it uses.
    """
    names = {
        _key(name): column for column, aliases in columns.items() for name in (column, *aliases)
    }
    text, header_line = _text_of(path), 1
    is_json = bool(path.suffix in (".json", ".jsonl") or re.match(r"\s*(\{|\[\s*[{\]])", text))
    if is_json:
        records, point_is_decimal = _json_records(path, text), True
    else:
        header_line, delimiter, header = _header_of(path, text, names, one_of)
        records = _csv_records(path, text, header_line, delimiter, header)
        point_is_decimal = delimiter != ";"
    table = Table(path, [], [], point_is_decimal, {}, report)
    for line, cells in records:
        filled = [(name, cell) for name, cell in cells if cell is not None and str(cell).strip()]
        for name, _ in filled:
            if name not in table.headers:
                table.headers[name] = names.get(_key(name))
        known = [(column, cell) for name, cell in filled if (column := table.headers[name])]
        if len(row := dict(known)) < len(known):
            _refuse_duplicates(path, line, [name for name, _ in filled], names)
        if filled:
            table.lines.append(line)
            table.rows.append(row)
        if len(table.rows) > MAX_ROWS:
            raise BadInput(f"{path} has over {MAX_ROWS:,} rows. Use a part of it.")
    if not any(table.has(column) for column in one_of):
        raise BadInput(
            f"{path} has no row with a value for {' or '.join(one_of)}. Its columns are: "
            f"{_listed(list(table.headers)) or 'none'}."
        )
    if header_line > 1:
        table.note("title_rows", f"Line {header_line} is the header. Those above it are not used.")
    if is_json:  # JSON has no comment rows, so the caller refuses an object without our fields
        return table
    comments = [index for index, row in enumerate(table.rows) if not row]
    return table.without(comments, "have values only in unused columns")


def _key(name: str) -> str:
    """Normalise a column name, so that case, spaces and punctuation do not matter."""
    return re.sub(r"[^a-z0-9#]", "", name.lower())


def _text_of(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise BadInput(f"{path} is larger than {MAX_BYTES:,} bytes. Use a part of it.")
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from error


Records = Iterator[tuple[int, list[tuple[str, Any]]]]


def _json_records(path: Path, text: str) -> Records:
    decoder, between = json.JSONDecoder(), re.compile(r"[\s,\[\]]*")
    start, end, line = 0, 0, 1
    while (gap := between.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            record, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{path}, line {line}: this is not JSON ({error}).") from error
        if not isinstance(record, dict):
            raise BadInput(f"{path}, line {line}: expected an object with named fields.")
        yield line, list(record.items())
    if text.lstrip().startswith("[") and not text.rstrip().endswith("]"):
        raise BadInput(f"{path} is cut off before the end of its list.")


def _refuse_duplicates(path: Path, line: int, header: list[str], names: Mapping[str, str]) -> None:
    seen: dict[str, str] = {}
    for name in header:
        if (column := names.get(_key(name))) in seen:
            raise BadInput(
                f"{path}, line {line}: two columns stand for {column} ({seen[column]} and {name}). "
                "Keep one of them."
            )
        if column:
            seen[column] = name


def _header_of(
    path: Path, text: str, names: Mapping[str, str], one_of: Collection[str]
) -> tuple[int, str, list[str]]:
    """Find the line number, delimiter and cells of the row that names the most known columns."""

    def known(cells: list[str]) -> set[str]:
        return {names[key] for key in map(_key, cells) if key in names}

    found = []
    for line, content in enumerate(
        islice(io.StringIO(text, newline=None), MAX_HEADER_LINE), start=1
    ):
        for delimiter in NO_DELIMITER + DELIMITERS:
            cells = next(csv.reader([content[:10_000]], delimiter=delimiter), [])
            if known(cells) & set(one_of):
                found.append((line, delimiter, [cell.strip() or "(unnamed)" for cell in cells]))
    if not found:
        raise BadInput(f"{path} has no header row with a column named {' or '.join(one_of)}.")
    best = max(found, key=lambda entry: (len(known(entry[2])), -entry[0], len(entry[2])))
    _refuse_duplicates(path, best[0], best[2], names)
    return best


def _csv_records(
    path: Path, text: str, header_line: int, delimiter: str, header: list[str]
) -> Records:
    csv.field_size_limit(MAX_BYTES)
    body = islice(io.StringIO(text, newline=None), header_line, None)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            line = header_line + reader.line_num
            if any(cell.strip() for cell in cells[len(header) :]):
                raise BadInput(
                    f"{path}, line {line}: there are more cells than the header has. Put a cell "
                    f"that contains {delimiter!r} in double quotes."
                )
            yield line, list(zip(header, cells, strict=False))
    except csv.Error as error:
        line = header_line + reader.line_num
        raise BadInput(f"{path}, line {line}: a quotation mark is misplaced ({error}).") from error
