"""What a shell script, a Python module or a settings file mentions: files, modules and variables.

The text is searched and not parsed, since it may be in any language and need not be valid.
"""

import re
from collections.abc import Iterable

from trainbench.config.variables import PER_JOB

PLACEHOLDER = re.compile(r"\$\{[^{}]{0,99}\}|\$\w+|\{[\w.:]{0,99}( ?[+-] ?\d[\w:]*)?\}|%[sd]")
NAME = re.compile(r"[\w.*/~+@-]+")
FLAG_PREFIX = re.compile(r"^(@|-[A-Za-z](?=.+\.\w))")  # as in @flags.txt and -cconfig.yaml
BARE_SUFFIX = re.compile(r"^\.\w+$")  # as in split + ".csv"
QUOTED = re.compile(r""""([^"\n]{1,300})"|'([^'\n]{1,300})'""")
COMMENT = re.compile(r"(?m)(?<!\S)#\s.*")
IMPORT = re.compile(r"\bfrom[ \t]+\.*(\w*)[\w.]*[ \t]+import([\w, \t]*)|\bimport([\w., \t]+)")
CHANGE_FOLDER = re.compile(r"""\b(?:cd|pushd)[ ]+["']?([\w./~+@-]{1,255})""")
# As in Path.home() / ".cache" / "data", or os.path.join(os.path.expanduser("~"), ".cache", "data").
JOINED_TO_HOME = re.compile(
    r"""(?:\bhome\(\)|expanduser\(["']~["']\))((?:\s*[/,]\s*["'][\w./-]+["'])+)"""
)
CONDA_ENVIRONMENT = re.compile(
    r"""(?:(?:conda|mamba|source)[ ]+activate|(?:conda|mamba)[ ]+run[ ].{0,80}?(?:-n|--name))"""
    r"""[ =]+["']?([\w.-]+)"""
)
RESUMING = re.compile(r"(?i)resum|checkpoint|ckpt|torch\.load\(|\.pth?\b")
ASSIGNMENT = re.compile(r"""(?m)(?:^|;)[ \t]*(\w+)[ ]*=[ ]*(?:Path\()?["']?([\w./-]+\.\w+)""")
# As in path = os.path.join(folder, "state.pt").
WEIGHTS_ASSIGNMENT = re.compile(
    r"""(?m)^[ \t]*(\w+)[ ]*=[^\n=]{1,200}?["'/]([\w.-]+\.(?:pth?|ckpt|pkl|npz))["']\)*[ ]*$"""
)
WRITES_VARIABLE = re.compile(
    r"""(?:>|\btee(?: -a)? )[ ]*"?\$\{?(\w+)|\bopen\((\w+),\s*(?:mode=)?["'][wax]|\b(\w+)\.write_"""
    r"""|\btorch\.save\([^\n]{1,200},[ ]*(\w+)\)"""
)
# A word in capitals, or any name that the text looks up in the environment.
VARIABLE = re.compile(
    r"""\b([A-Z][A-Z0-9_]*)\b|\b(?:environ|getenv|env)(?:\.\w+)?[\[(]\s*["'](\w+)["']"""
)
# The start of several variables' names, as in "APP_" + key, ${!APP_*} or env_prefix="app".
PREFIX = re.compile(
    r"""(?<![\w$}])([A-Z][A-Z0-9_]*_)(?!\w)|\b\w*env\w*_prefix\W{1,6}["'](\w+)["']"""
    r"""|startswith\(["']([A-Z]\w+)["']"""
)
# Code that goes through the environment or computes a name, and the libraries that do so for it.
READS_ANY_VARIABLE = re.compile(
    r"""
    \benviron\.(items|keys)\( | \bfor\b.{1,60}\benviron\b(?![.\[]) | \bexpandvars\(
    | \b(environ\[|environ\.get\(|getenv\() \s* (?!["']\w+["']\s*[\]),])
    | (?<![\w./-])(env|printenv)[ ]*(\||["$]) | \$\{! | \bcompgen[ ]-[ev]
    | \b(BaseSettings|[Dd]ynaconf|environs|decouple|configargparse|auto_envvar_prefix|default_env)\b
    """,
    re.VERBOSE,
)
STATEMENT_LENGTH = 120  # a prefix within so many characters limits what such code reads
ANY_VARIABLE = "*"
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
    assignments = ASSIGNMENT.findall(text) + WEIGHTS_ASSIGNMENT.findall(COMMENT.sub("", text))
    assigned = {value for name, value in assignments if name in written_to}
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
    for parts in JOINED_TO_HOME.findall(text):
        read["/".join(["~", *(a or b for a, b in QUOTED.findall(parts))])] = None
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


def conda_environments_in(text: str) -> list[str]:
    """The names that follow `conda activate` or `conda run --name`."""
    return CONDA_ENVIRONMENT.findall(COMMENT.sub("", text))


def mentions_checkpoints(text: str) -> bool:
    return bool(RESUMING.search(text))


def variables_in(text: str) -> set[str]:
    """The words that may name a variable, whether or not it is set at present.

    `APP_*` stands for those with a prefix, and `ANY_VARIABLE` for those that cannot be told.
    """
    text = COMMENT.sub("", text)
    names = {"".join(groups) for groups in VARIABLE.findall(text)}
    names |= {f"{prefix}*" for prefix in _prefixes_in(text)}
    if reads_any_variable(text):
        names.add(ANY_VARIABLE)
    return {name for name in names if not PER_JOB.fullmatch(name)}


def variables_among(names: Iterable[str], text: str) -> set[str]:
    """The variables that the text has as a word or a prefix, since code may read one in any way."""
    text = COMMENT.sub("", text)
    words, prefixes = set(re.findall(r"\w+", text)), _prefixes_in(text)
    if reads_any_variable(text):  # as in os.getenv(key.upper())
        words |= set(map(str.upper, words))
    found = (name for name in names if name in words or name.startswith(prefixes))
    return {name for name in found if not PER_JOB.fullmatch(name)}


def reads_any_variable(text: str) -> bool:
    """Whether the code may read variables of which it spells neither the name nor a prefix."""
    return any(
        not _prefixes_in(text[found.start() : found.end() + STATEMENT_LENGTH])
        for found in READS_ANY_VARIABLE.finditer(text)
    )


def _prefixes_in(text: str) -> tuple[str, ...]:
    return tuple("".join(groups).upper() for groups in PREFIX.findall(text))
