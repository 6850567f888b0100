"""What a shell script, a Python module or a settings file mentions: files, modules and variables.

The text is searched and not parsed, since it may be in any language and need not be valid.
"""

import re
from collections.abc import Iterable

from trainbench.config.variables import PER_SESSION

PLACEHOLDER = re.compile(r"\$\{[^{}]{0,99}\}|\$\w+|\{[\w.:]{0,99}\}|%[sd]")
NAME = re.compile(r"[\w.*/~+@-]+")
FLAG_PREFIX = re.compile(r"^(@|-[A-Za-z](?=.+\.\w))")  # as in @flags.txt and -cconfig.yaml
BARE_SUFFIX = re.compile(r"^\.\w+$")  # as in split + ".csv"
QUOTED = re.compile(r""""([^"\n]{1,300})"|'([^'\n]{1,300})'""")
COMMENT = re.compile(r"(?m)(?<!\S)#\s.*")
IMPORT = re.compile(r"\bfrom[ \t]+\.*(\w*)[\w.]*[ \t]+import([\w, \t]*)|\bimport([\w., \t]+)")
CHANGE_FOLDER = re.compile(r"""\b(?:cd|pushd)[ ]+["']?([\w./~+@-]{1,255})""")
RESUMING = re.compile(r"(?i)resum|checkpoint|ckpt|torch\.load\(|\.pth?\b")
ASSIGNMENT = re.compile(r"""(?m)(?:^|;)[ \t]*(\w+)[ ]*=[ ]*(?:Path\()?["']?([\w./-]+\.\w+)""")
WRITES_VARIABLE = re.compile(
    r"""(?:>|\btee(?: -a)? )[ ]*"?\$\{?(\w+)|\bopen\((\w+),\s*(?:mode=)?["'][wax]|\b(\w+)\.write_"""
)
# A word in capitals, or any name that the text looks up in the environment.
VARIABLE = re.compile(
    r"""\b([A-Z][A-Z0-9_]*)\b|\b(?:environ|getenv|env)(?:\.\w+)?[\[(]\s*["'](\w+)["']"""
)
# The ways in which shell and Python name what they write: just before the name, and just after it.
WRITES_BEFORE = re.compile(
    r"""
    (?: > | \b(?:tee|touch|mkdir|rm) (?:[ ]+-\w+)* [ ]
      # The only or the last argument of a call that saves.
      | (?:save\w*|to_csv|to_json) \( (?: [^\n]{0,200}? , (?=[ ]*f?["'][^"'\n]*["']\)) )?
      # The value of a flag or a variable such as --output-dir, or its default.
      | (?<![a-z]) (?:out|output|log|logging|save|result|metric|summary|report) s?
        (?:[-_]?(?:dir|file|path))? (?: ["']?[ ]*[=:] | [ ] | ["'],[^()\n]*default= )
    ) [ ]* (?:Path\()? (?:f?["'])?
    """,
    re.IGNORECASE | re.VERBOSE,
)
WRITES_AFTER = re.compile(r"""["'](,\s*(mode=)?["'][wax]|\)\.(write_|touch|mkdir|open\(.[wa]))""")


def names_in(text: str, *, is_python: bool) -> tuple[list[str], set[str]]:
    """The words that may name a file to read, and those that name one to write.

    A variable within a word becomes `*`.
    """
    written_to = {name for names in WRITES_VARIABLE.findall(text) for name in names}
    assigned = {value for name, value in ASSIGNMENT.findall(text) if name in written_to}
    text = PLACEHOLDER.sub("*", COMMENT.sub("", text))
    quoted = [found.span(found.lastindex or 0) for found in QUOTED.finditer(text)]
    # Outside its strings, Python names variables and not files.
    spans = quoted if is_python else [(0, len(text))]
    words = [word.span() for span in spans for word in NAME.finditer(text, *span)]
    targets = {found.end() for found in WRITES_BEFORE.finditer(text)}
    read, written = dict[str, None](), set()
    for start, end in (*quoted, *words):
        if start in targets or text[start:end] in assigned or WRITES_AFTER.match(text, end):
            written.add(text[start:end])
        else:
            name = text[start:end]
            read |= dict.fromkeys(
                [name, FLAG_PREFIX.sub("", name), BARE_SUFFIX.sub(r"*\g<0>", name)]
            )
    return list(read), written


def imports_in(text: str) -> list[str]:
    """The first part of each imported module's name."""
    found = (package or re.sub(r"\.\w*", "", a + b) for package, a, b in IMPORT.findall(text))
    return list(dict.fromkeys(re.findall(r"\w+", " ".join(found))))


def folders_entered(text: str) -> list[str]:
    """The folders that the text changes to with `cd`, or adds to Python's path."""
    lines = re.findall(r"sys\.path\b.*", text)
    added = ("/".join(a or b for a, b in QUOTED.findall(line)) for line in lines)
    return [*CHANGE_FOLDER.findall(text), *added]


def mentions_checkpoints(text: str) -> bool:
    return bool(RESUMING.search(text))


def variables_in(text: str) -> set[str]:
    """The words that may name a variable, whether or not it is set at present."""
    names = {"".join(groups) for groups in VARIABLE.findall(COMMENT.sub("", text))}
    return {name for name in names if not PER_SESSION.fullmatch(name)}


def variables_among(names: Iterable[str], text: str) -> set[str]:
    """The variables that appear as a word in the text, since code may read one in any way."""
    words = set(re.findall(r"\w+", COMMENT.sub("", text)))
    return {name for name in words.intersection(names) if not PER_SESSION.fullmatch(name)}
