"""Reads the variables that a submitter's config script exports, without running it.

To find one config, hundreds of strangers' scripts are read, so none of them is given to a shell.
This interprets the small part of Bash that they use, and refuses every other line.
"""

import ast
import operator
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainbench.audit.tree import read_small
from trainbench.core.errors import BadInput

MAX_FILES, MAX_CHARACTERS = 30, 4096  # real configs source 6 files, and have lines of 200
NAME = r"[A-Za-z_]\w*"
EXPANSION = re.compile(
    rf"\$\(\((?P<sum>[^;]*)\)\)|\$(?P<bare>{NAME})"
    rf"|\$\{{(?P<name>{NAME})(?:(?P<rule>:-|:=)(?P<default>[\w./,:+-]*))?\}}"
)
# The parts of a word: quoted text, an expansion, or a character that means nothing to the shell.
PART = re.compile(rf"""'[^']*'|"[^"`\\]*"|{EXPANSION.pattern}|[\w./,:=+@%!-]""")
WORD = re.compile(rf"(?:{PART.pattern})++")
TOKEN = re.compile(rf"\s*(?:#.*|(?P<token>;|&&|\[\[?|\]\]?|{WORD.pattern}))")
ASSIGNMENT = re.compile(rf"({NAME})=(.*)")
# The two uses of other programs: to source a file beside this one, and to name the config.
SOURCE = re.compile(r'(?:source|\.) "?\$\(dirname "?\$\{BASH_SOURCE\[0\]\}"?\)/([\w./+-]+)"?')
OWN_NAME = re.compile(
    r"export DGXSYSTEM=\$\(basename \$\(readlink -f \$\{BASH_SOURCE\[(\d)\]\}\) "
    r"\| sed 's/\^config_//' \| sed 's/\\\.sh\$//' ?\)"
)
ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: int(left / right),  # Bash rounds toward zero
}
COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "-eq": operator.eq,
    "-ne": operator.ne,
    "-gt": operator.gt,
    "-ge": operator.ge,
    "-lt": operator.lt,
    "-le": operator.le,
}
NOT_A_SETTING = "it does more than set variables, and trainbench runs no config script"


def name_of(config: Path) -> str:
    """The value of DGXSYSTEM, by which run scripts and logs name a config."""
    return config.name.removeprefix("config_").removesuffix(".sh")


def exported_by(config: Path, submitter: Path) -> dict[str, str]:
    """The variables that sourcing the script would export. It may source the submitter's files."""
    shell = _Shell(submitter.resolve())
    shell.source([config])
    return {name: value for name, value in shell.values.items() if name in shell.exported}


class _Shell:
    def __init__(self, root: Path) -> None:
        self.values: dict[str, str] = {}
        self.exported: set[str] = set()
        self._root, self._files_read = root, 0
        self._conditions: list[bool] = []  # of the `if` blocks around the current line

    def source(self, stack: list[Path]) -> None:
        """Interpret the first file of `stack`, which is BASH_SOURCE."""
        self._files_read += 1
        file, where = stack[0], stack[0].name
        try:
            if self._files_read > MAX_FILES:
                raise ValueError(f"the config sources more than {MAX_FILES} files")
            if not file.resolve().is_relative_to(self._root):
                raise ValueError("it lies outside the submitter's folder")
            lines = read_small(file).decode("utf-8-sig").splitlines()
            for number, line in enumerate(lines, 1):
                where = f"{file.name}, line {number}"
                self._line(line.strip(), stack)
        except (OSError, ValueError, SyntaxError, ArithmeticError, RecursionError) as error:
            raise BadInput(f"{where}: {error}") from error

    def _line(self, line: str, stack: list[Path]) -> None:
        if len(line) > MAX_CHARACTERS:
            raise ValueError(f"it is longer than {MAX_CHARACTERS} characters")
        if sourced := SOURCE.fullmatch(line):
            if all(self._conditions):
                self.source([stack[0].parent / sourced[1], *stack])
        elif (named := OWN_NAME.fullmatch(line)) and int(named[1]) < len(stack):
            self._command(["export", f"DGXSYSTEM='{name_of(stack[int(named[1])].resolve())}'"])
        else:
            for words in _commands_in(line):
                self._command(words)

    def _command(self, words: list[str]) -> None:
        match words:
            case ["if", "[[" | "[", *condition, "]]" | "]"]:
                self._conditions.append(all(self._conditions) and self._holds(condition))
            case ["else"] if self._conditions:
                self._conditions[-1] = not self._conditions[-1]
            case ["fi"] if self._conditions:
                self._conditions.pop()
            case ["if" | "elif" | "else" | "fi", *_] | ["then", _, *_]:
                raise ValueError(NOT_A_SETTING)
            case [] | ["then"]:
                pass
            case _ if not all(self._conditions):
                pass
            case [":", word]:
                self._expanded(word)
            case ["unset", name]:
                self.values.pop(name, None)
                self.exported.discard(name)
            case ["export", word]:
                self.exported.add(word if word.isidentifier() else self._assign(word))
            case [word]:
                self._assign(word)
            case _:
                raise ValueError(NOT_A_SETTING)

    def _assign(self, word: str) -> str:
        if not (assignment := ASSIGNMENT.fullmatch(word)):
            raise ValueError(NOT_A_SETTING)
        name, value = assignment[1], self._expanded(assignment[2])
        if len(value) > MAX_CHARACTERS:
            raise ValueError(f"{name} is longer than {MAX_CHARACTERS} characters")
        self.values[name] = value
        return name

    def _holds(self, condition: list[str]) -> bool:
        match [self._expanded(word) for word in condition]:
            case [left, test, right] if test in COMPARISONS:
                return COMPARISONS[test](int(left or 0), int(right or 0))
            case [left, "==" | "=" | "!=" as test, right]:
                return (left == right) != (test == "!=")
        raise ValueError(NOT_A_SETTING)

    def _expanded(self, word: str) -> str:
        text = ""
        for part in (found[0] for found in PART.finditer(word)):
            if part.startswith("'"):
                text += part[1:-1]
            elif "$" in EXPANSION.sub("", part):
                raise ValueError(NOT_A_SETTING)
            else:
                text += EXPANSION.sub(self._value_of, part.strip('"'))
        return text

    def _value_of(self, expansion: re.Match[str]) -> str:
        if expansion["sum"] is not None:
            formula = EXPANSION.sub(self._value_of, expansion["sum"])
            return str(self._calculated(ast.parse(formula.strip(), mode="eval").body))
        name = expansion["bare"] or expansion["name"]
        if expansion["rule"] and not self.values.get(name):
            if expansion["rule"] == ":=":
                self.values[name] = expansion["default"]
            return expansion["default"]
        return self._variable(name)

    def _variable(self, name: str) -> str:
        if name not in self.values:
            raise ValueError(f"it takes {name} from the submitter's shell")
        return self.values[name]

    def _calculated(self, node: ast.expr) -> int:
        match node:
            case ast.Constant(int() as value):
                return value
            case ast.Name(name):
                return int(self._variable(name))
            case ast.BinOp(left, sign, right) if type(sign) in ARITHMETIC:
                return ARITHMETIC[type(sign)](self._calculated(left), self._calculated(right))
        raise ValueError(NOT_A_SETTING)


def _commands_in(line: str) -> list[list[str]]:
    """Split a line into commands and their words. Assignments never fail, so && is like `;`."""
    commands: list[list[str]] = [[]]
    position = 0
    while position < len(line):
        if not (found := TOKEN.match(line, position)):
            raise ValueError(NOT_A_SETTING)
        position = found.end()
        if found["token"] in (";", "&&"):
            commands.append([])
        elif found["token"]:
            commands[-1].append(found["token"])
    return commands
