"""Tables as people save them: CSV from any spreadsheet, JSON Lines, or a JSON list."""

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
from trainbench.report.terminal import console, finding_line

MAX_BYTES = 2**30
MAX_ROWS = 2_000_000
MOST_LISTED = 30
TITLE_ROWS = 30  # that may stand above the header
DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"
CURRENCY = re.compile(r"[$€£¥₹]|^[A-Z]{3}|[A-Z]{3}$")
CODES = {"USD": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "INR": "₹"}
DECORATION = re.compile(rf"[\s'\u2019]|{CURRENCY.pattern}")  # also grouping spaces
PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # a thousand and more, or one and a bit
GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?")

Columns = Mapping[str, Sequence[str]]  # our name: the other names it goes by
Tell = Callable[[Finding], None]  # hears of every row and column that is not used


def print_finding(finding: Finding) -> None:
    console(stderr=True).print(finding_line(finding))


@dataclass(frozen=True)
class Table:
    path: Path
    lines: list[int]
    rows: list[dict[str, Any]]  # without the empty cells
    point_is_decimal: bool  # as in JSON, and in CSV with commas between the cells
    headers: dict[str, str | None]  # each column with a value, as it is written: our name for it
    tell: Tell

    def has(self, column: str) -> bool:
        return any(column in row for row in self.rows)

    def has_header(self, name: str) -> bool:
        """Whether a column has this name, even one that is not used."""
        return _key(name) in map(_key, self.headers)

    def refuse(self, index: int, problem: str) -> NoReturn:
        raise BadInput(f"{self.path}, line {self.lines[index]}: {problem}.")

    def note(self, code: str, message: str) -> None:
        self.tell(Finding(level="note", code=code, message=message, file=str(self.path)))

    def report_unused(self, used: Collection[str]) -> None:
        if unused := [name for name, ours in self.headers.items() if ours not in used]:
            self.note("unused_columns", f"These columns are not used: {_listed(unused)}.")

    def without(self, indices: Collection[int], reason: str) -> "Table":
        """The other rows. `reason` completes "rows that ..."."""
        if not (dropped := set(indices)):
            return self
        if len(dropped) == len(self.rows):
            raise BadInput(f"{self.path} has only rows that {reason}.")
        lines = _listed([str(self.lines[index]) for index in sorted(dropped)])
        message = (
            f"Rows that {reason} are left out: {len(dropped):,} of {len(self.rows):,} "
            f"(line {lines})."
        )
        self.tell(warning("rows_left_out", message, str(self.path)))
        kept = [index for index in range(len(self.rows)) if index not in dropped]
        return replace(
            self, lines=[self.lines[at] for at in kept], rows=[self.rows[at] for at in kept]
        )

    def require(self, column: str) -> None:
        for index, row in enumerate(self.rows):
            if column not in row:
                self.refuse(index, f"{column} is empty. Fill it in, or remove the row")

    def texts(self, column: str) -> list[str]:
        return [str(row.get(column, "")).replace("\xa0", " ").strip() for row in self.rows]

    def numbers(self, column: str, *, whole: bool = False) -> list[float | None]:
        """Not negative. The column as a whole shows whether 1,250 has a decimal comma."""
        signs = {sign for text in self.texts(column) for sign in CURRENCY.findall(text)}
        if len({CODES.get(sign, sign) for sign in signs}) > 1:
            raise BadInput(f"{self.path} mixes {' and '.join(sorted(signs))} in {column}. Use one.")
        cells = [DECORATION.sub("", text) for text in self.texts(column)]
        marks = {mark for cell in cells if (mark := _decimal_mark(cell.rstrip("%")))}
        numbers: list[float | None] = []
        for index, cell in enumerate(cells):
            if column not in self.rows[index]:
                numbers.append(None)
                continue
            digits, shown = (
                cell.removesuffix("%"),
                f"{column} is {str(self.rows[index][column])[:40]!r}",
            )
            mark = _decimal_mark(digits) or "."
            if EITHER.fullmatch(digits):
                if len(marks) == 1:
                    mark = next(iter(marks))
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
                self.refuse(index, f"{shown}, and not a {'whole ' * whole}number of 0 or more")
            numbers.append(number)
        return numbers


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_LISTED:,} more" if len(names) > MOST_LISTED else ""
    return ", ".join(name[:40] for name in names[:MOST_LISTED]) + more


def _decimal_mark(cell: str) -> str | None:
    """The one that this cell proves."""
    marks = re.findall(r"[.,]", cell)
    if not marks or EITHER.fullmatch(cell):
        return None
    if marks.count(marks[-1]) > 1:
        return "," if marks[-1] == "." else "."
    return str(marks[-1])


def read_table(
    path: Path, columns: Columns, one_of: Collection[str], tell: Tell = print_finding
) -> Table:
    """Of the `columns`, the table must have `one_of`. The caller ends with `report_unused`."""
    names = {_key(name): ours for ours, others in columns.items() for name in (ours, *others)}
    text, header_line = _text_of(path), 1
    is_json = bool(path.suffix in (".json", ".jsonl") or re.match(r"\s*(\{|\[\s*[{\]])", text))
    if is_json:
        records, point_is_decimal = _json_records(path, text), True
    else:
        header_line, delimiter, header = _header_of(path, text, names, one_of)
        records = _csv_records(path, text, header_line, delimiter, header)
        point_is_decimal = delimiter != ";"
    table = Table(path, [], [], point_is_decimal, {}, tell)
    for line, cells in records:
        filled = [(name, cell) for name, cell in cells if cell is not None and str(cell).strip()]
        for name, _ in filled:
            if name not in table.headers:
                table.headers[name] = names.get(_key(name))
        known = [(ours, cell) for name, cell in filled if (ours := table.headers[name])]
        if len(row := dict(known)) < len(known):
            _refuse_doubles(path, line, [name for name, _ in filled], names)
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
    if is_json:  # an object with none of our fields is no remark, and the caller refuses it
        return table
    remarks = [index for index, row in enumerate(table.rows) if not row]
    return table.without(remarks, "have values only in unused columns")


def _key(name: str) -> str:
    return re.sub(r"[^a-z0-9#]", "", name.lower())


def _text_of(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise BadInput(f"{path} is larger than {MAX_BYTES:,} bytes. Use a part of it.")
        data = path.read_bytes()
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if is_wide else "utf-8-sig")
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
        raise BadInput(f"{path} breaks off before the end of its list.")


def _refuse_doubles(path: Path, line: int, header: list[str], names: Mapping[str, str]) -> None:
    seen: dict[str, str] = {}
    for name in header:
        if (ours := names.get(_key(name))) in seen:
            raise BadInput(
                f"{path}, line {line}: two columns stand for {ours} ({seen[ours]} and {name}). "
                "Keep one of them."
            )
        if ours:
            seen[ours] = name


def _header_of(
    path: Path, text: str, names: Mapping[str, str], one_of: Collection[str]
) -> tuple[int, str, list[str]]:
    def known(cells: list[str]) -> set[str]:
        return {names[key] for key in map(_key, cells) if key in names}

    found = []
    for line, content in enumerate(islice(io.StringIO(text, newline=None), TITLE_ROWS), start=1):
        for delimiter in NO_DELIMITER + DELIMITERS:
            cells = next(csv.reader([content[:10_000]], delimiter=delimiter), [])
            if known(cells) & set(one_of):
                found.append((line, delimiter, [cell.strip() or "(unnamed)" for cell in cells]))
    if not found:
        raise BadInput(f"{path} has no header row with a column named {' or '.join(one_of)}.")
    best = max(found, key=lambda entry: (len(known(entry[2])), -entry[0], len(entry[2])))
    _refuse_doubles(path, best[0], best[2], names)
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
                    f"that holds {delimiter!r} in double quotes."
                )
            yield line, list(zip(header, cells, strict=False))
    except csv.Error as error:
        line = header_line + reader.line_num
        raise BadInput(f"{path}, line {line}: a quotation mark is astray ({error}).") from error
