"""A row of the table of what changed, as `compare` and `history` show it."""

from os.path import commonprefix

from trainbench.report.document import Row
from trainbench.report.text import shortened

CONTEXT = 20  # the characters that are kept before the first difference in two long values


def change_row(what: str, values: dict[str, str | None]) -> Row:
    """`values` has the old and the new value, by the heading of its column."""
    old, new = values.values()
    if old and new and shortened(old) == shortened(new):
        start = len(commonprefix([old, new])) - CONTEXT  # noqa: RUF071 (these are not paths)
        values = {key: f"...{text[start:]}" for key, text in zip(values, (old, new), strict=True)}
    name = f"{what} (a hash of its value)" if what[0] == "$" else what
    return {"Changed": name, **{key: shortened(text) for key, text in values.items()}}
