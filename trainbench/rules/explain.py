"""Puts a failed check of a rule file into words: what was found, and what the rule wants."""

import ast
import math
import re
import reprlib
from contextlib import suppress
from typing import Any

from trainbench.rules.rule_files import Line

VALUE = "v['value']"
RELATIONS: dict[type[ast.cmpop], str] = {
    ast.Eq: "",
    ast.NotEq: "anything but ",
    ast.Lt: "less than ",
    ast.LtE: "at most ",
    ast.Gt: "more than ",
    ast.GtE: "at least ",
    ast.In: "one of ",
}
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80
_brief.maxlist = _brief.maxdict = 20
_brief.maxlevel = 2


def shown(value: object) -> str:
    """A logged value, short enough for a message."""
    return _brief.repr(value)


def explain(source: str, line: Line, scope: dict[str, Any]) -> str:
    names = scope | {"ll": line, "v": line.value}
    check = ast.parse(source, mode="eval").body
    with suppress(Exception):  # the value may be of a type that the rule cannot calculate with
        if comparison := _comparison(check, names):
            subject, wanted = comparison
            found = shown(_evaluate(subject, names))
            return f"{_in_words(subject, line.key)} is {found}; the rule wants {wanted}."
    if VALUE in source:
        found = f"is {shown(line.value['value'])}"
    elif _reads_line(check):
        metadata = {k: v for k, v in line.value["metadata"].items() if k not in ("file", "lineno")}
        found = f"has the metadata {shown(metadata)}"
    else:
        return f"{line.key} does not fit what came before; the rule wants {_in_words(check, '')}."
    return f"{line.key} {found}; the rule wants {condition(source, line.key, scope)}."


def condition(source: str, key: str, scope: dict[str, Any]) -> str:
    """A check with everything worked out that does not depend on the line."""

    class Fold(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            if isinstance(node, ast.Subscript | ast.BinOp) and not _reads_line(node):
                with suppress(Exception):
                    if isinstance(value := _evaluate(node, scope), int | float):
                        return ast.Constant(value)
            return self.generic_visit(node)

    return _in_words(Fold().visit(ast.parse(source, mode="eval").body), key)


def _comparison(check: ast.expr, names: dict[str, Any]) -> tuple[ast.expr, str] | None:
    """For a check that compares the line with something known: the subject and what it must be."""
    if not isinstance(check, ast.Compare) or len(check.ops) > 1:
        return None
    left, relation, right = check.left, type(check.ops[0]), check.comparators[0]
    if not _reads_line(left) or _reads_line(right):
        return None
    bound = _evaluate(right, names)
    match left:
        case ast.Call(func=ast.Name("abs"), args=[ast.BinOp(subject, ast.Sub(), centre)]):
            return subject, f"{shown(_evaluate(centre, names))}, to within {shown(bound)}"
        case ast.BinOp(subject, ast.Mult(), ast.Constant(int(factor))) if relation is ast.Eq:
            # The product must be equal to the last bit, which the plain quotient may miss.
            near = bound / factor
            around = (float(f"{near:.12g}"), near, *(math.nextafter(near, end) for end in (0, 1)))
            if exact := [value for value in around if value * factor == bound]:
                return subject, shown(exact[0])
    return left, RELATIONS[relation] + shown(bound)


def _reads_line(node: ast.AST) -> bool:
    return any(isinstance(part, ast.Name) and part.id in ("v", "ll") for part in ast.walk(node))


def _evaluate(node: ast.expr, names: dict[str, Any]) -> Any:
    return eval(compile(ast.Expression(node), "<rule>", "eval"), dict(names))


def _in_words(node: ast.AST, key: str) -> str:
    text = ast.unparse(node).replace("ll.timestamp", f"the time of {key} in ms")
    text = re.sub(r"v\['metadata'\]\['(\w+)'\]", rf"{key}'s \1", text)
    text = re.sub(r"(?:\bs|v\['value'\])\['(\w+)'\]", r"\1", text)
    return text.replace(VALUE, key).replace("v['metadata']", "metadata").replace(" | ", " or ")
