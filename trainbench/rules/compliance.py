"""Applies the official rule files to a log or a config, and explains each broken rule."""

import ast
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, error, warning
from trainbench.rules import official
from trainbench.rules.mllog import MAX_RECORD_BYTES, Event, Log, short_repr
from trainbench.rules.official import Line, Rule, RuleFile, Snippet

# For logs without a ruleset. This round's common.yaml has only rules that all later rounds share.
COMMON_RULESET = "5.0.0"
MIN_OCCURRENCES = {"EXACTLY_ONE": 1, "AT_LEAST_ONE": 1}
WITHOUT_TIMES = (
    "The rules want it on every line, and a log whose times were removed cannot be scored."
)
VALUE = "v['value']"  # how a rule's Python snippet refers to the logged value
RELATIONS: dict[type[ast.cmpop], str] = {
    ast.Eq: "",
    ast.NotEq: "anything but ",
    ast.Lt: "less than ",
    ast.LtE: "at most ",
    ast.Gt: "more than ",
    ast.GtE: "at least ",
    ast.In: "one of ",
}


def violations(name: str, log: Log, ruleset: str | None) -> list[Finding]:
    """List why a log does not comply. Without a ruleset, only the common rules are applied."""
    found = list(_read_problems(log))
    if log.events:
        found += _Checker(log.events).run(ruleset or COMMON_RULESET, follow=ruleset is not None)
    return [finding.replace(file=name) for finding in found]


def check_hyperparameters(
    benchmark: str, ruleset: str, known: Mapping[str, Any], division: str = "closed"
) -> list[Finding]:
    """List the rules that a run with these values, given by MLLOG key, is certain to break."""
    ruleset = official.ruleset_named(ruleset)
    if ruleset not in official.rulesets_with(benchmark):
        raise BadInput(not_in_ruleset(benchmark, ruleset))
    values = {**known, "submission_division": division, "submission_benchmark": benchmark}
    checker = _ConfigChecker(Event(key, value, {}, time_ms=0) for key, value in values.items())
    return [error("hyperparameter", finding.message) for finding in checker.run(ruleset)]


def reaches_target(
    events: Iterable[Event], benchmark: str, ruleset: str, division: str = "closed"
) -> bool:
    """Whether any evaluation meets the quality target in a division's rule file.

    The open division's file may have another target than the closed division's, or none.
    """
    file = official.division_rules(benchmark, ruleset, division)
    checker = _Checker(event for event in events if event.key == "eval_accuracy")
    checker.begin(file)
    for line in reversed(checker.lines):
        with suppress(Exception):
            if any(checker.evaluate(target, line) for target in file.rules[line.key].targets):
                return True
    return False


def not_in_ruleset(benchmark: str, ruleset: str) -> str:
    others = ", ".join(official.rulesets_with(benchmark)) or "no ruleset"
    hint = official_name_hint(benchmark)
    return f"{benchmark} is not a benchmark of ruleset {ruleset}; it is in {others}.{hint}"


def official_name_hint(benchmark: str) -> str:
    """A sentence to append if a name is an official one but for its case and punctuation."""
    by_letters = {re.sub(r"[\W_]", "", name): name for _, name in official.table_files()}
    name = by_letters.get(re.sub(r"[\W_]", "", benchmark.lower()), benchmark)
    return "" if name == benchmark else f" Did you mean {name}?"


def _read_problems(log: Log) -> Iterator[Finding]:
    if log.problem:
        yield warning("unreadable", f"The file cannot be read to its end: {log.problem}.")
    elif not log.events and not log.unreadable_lines:
        yield warning("not_a_log", "The file is empty or holds no MLLOG line of a run.")
    if log.unreadable_lines:
        line, *others = log.unreadable_lines
        message = (
            f"This MLLOG line is cut short, garbled or over {MAX_RECORD_BYTES // 2**20} MiB; the "
            "rules want one JSON object with time_ms, key, value and metadata."
        )
        more = f" So are the lines {short_repr(others)}." if others else ""
        if log.lacks_times:
            message = f"This MLLOG line has no time_ms. {WITHOUT_TIMES}"
            more = f" The lines {short_repr(others)} cannot be used either." if others else ""
        yield warning("unreadable", message + more, line=line)


class _Checker:
    """Applies the rule files to one log, starting at common.yaml, which enqueues the others."""

    ignored_errors: tuple[type[Exception], ...] = ()  # a rule that raises one of these is skipped

    def __init__(self, events: Iterable[Event]) -> None:
        self.lines = [
            Line(e.key, {"value": e.value, "metadata": e.metadata}, e.time_ms, e.line)
            for e in events
        ]
        self.queue: list[str] = []
        self.scope: dict[str, Any] = {}
        # Findings by key and cause. A later file's rule for a key replaces those of earlier files.
        self.by_key: dict[str, dict[str, Finding]] = defaultdict(dict)
        self.final: dict[str, Finding] = {}  # findings that no later file can replace

    def run(self, ruleset: str, *, follow: bool = True) -> list[Finding]:
        self.enqueue(f"training_{ruleset}/common.yaml")
        for name in self.queue:  # applying a file may append to the queue
            if name in official.rule_file_paths():
                self.apply(official.rule_file(name))
            else:
                self.fail(
                    f"The log calls for the rule file {short_repr(name)}, which does not exist."
                )
            if not follow:
                break
        replaceable = (finding for found in self.by_key.values() for finding in found.values())
        return [*replaceable, *self.final.values()]

    def enqueue(self, name: str) -> None:
        if name not in self.queue:
            self.queue.append(name)

    def fail(self, message: str, line: int | None = None, code: str = "compliance") -> None:
        self.final.setdefault(message, warning(code, message, line=line))

    def evaluate(self, snippet: Snippet, line: Line) -> Any:
        return eval(snippet.code, self.scope, {"ll": line, "v": line.value})

    def begin(self, file: RuleFile) -> None:
        self.scope = {
            "s": {},
            "math": math,
            "enqueue_config": self.enqueue,
            "is_integer": lambda value: abs(value - round(value)) < 1e-5,
        }
        for snippet in file.begin:
            try:
                exec(snippet.code, self.scope, {"loglines": self.lines})
            except Exception as problem:
                self.fail(f"The rules cannot gather the log's evaluations: {short_repr(problem)}.")

    def apply(self, file: RuleFile) -> None:
        self.begin(file)
        seen: dict[str, list[Line]] = {key: [] for key in file.rules}
        for key in file.rules:
            self.by_key.pop(key, None)
        reached = set()
        for line in self.lines:
            if (rule := file.rules.get(line.key)) is None:
                continue
            earlier = seen[line.key]
            if not earlier or "submission_" not in line.key:  # every rank may log these keys
                self.visit(rule, line)
            if not earlier:
                self.run_snippets(rule.first_checks, line)
            for target in rule.targets:
                try:
                    if self.evaluate(target, line):
                        reached.add(line.key)
                except Exception:
                    if target.source not in self.final:
                        self.final[target.source] = self.finding(target, line)
            earlier.append(line)
        for key, rule in file.rules.items():
            self.check_occurrence(key, rule.occurrence, seen)
            if rule.targets and seen[key] and key not in reached:
                last = seen[key][-1]
                quality = short_repr(last.value["value"])
                message = (
                    f"No evaluation reaches the target: the last is {quality}; "
                    f"the rule wants {_condition(rule.targets[0].source, key, self.scope)}."
                )
                self.fail(message, max(last.lineno, 0) or None, code="target_missed")
        end = Line("The end of the log", {"value": None, "metadata": {}})
        self.visit(file.end, end)
        self.final |= self.by_key.pop(end.key, {})

    def visit(self, rule: Rule, line: Line) -> None:
        if rule.before:
            self.run_snippets(rule.before, line, must_hold=False)
        self.run_snippets(rule.checks, line)
        if rule.after:
            self.run_snippets(rule.after, line, must_hold=False)

    def run_snippets(self, snippets: list[Snippet], line: Line, *, must_hold: bool = True) -> None:
        for snippet in snippets:
            try:
                if self.evaluate(snippet, line) or not must_hold:
                    continue
            except Exception as problem:
                if isinstance(problem, self.ignored_errors):
                    continue
            found = self.by_key[line.key]
            if snippet.source not in found:  # report only the first line that breaks a rule
                found[snippet.source] = self.finding(snippet, line, must_hold)
            return  # a key's later checks assume that its earlier checks passed

    def finding(self, snippet: Snippet, line: Line, is_check: bool = True) -> Finding:
        if is_check:
            message = _explain(snippet.source, line, self.scope)
        else:
            message = (
                f"{line.key} is {short_repr(line.value['value'])}, which the rules cannot "
                "calculate with: it is of the wrong type, or comes before a key that it depends on."
            )
        return warning("compliance", message, line=max(line.lineno, 0) or None)

    def check_occurrence(self, key: str, occurrence: str, seen: dict[str, list[Line]]) -> None:
        lines = seen[key]
        kind, _, argument = occurrence.removesuffix(")").partition("(")
        if kind == "AT_LEAST_ONE_OR":
            keys = sorted({key, *map(str.strip, argument.split(","))})
            if not any(seen.get(other) for other in keys):
                self.fail(f"Neither {' nor '.join(keys)} is logged; the rules want one of them.")
            return
        minimum = int(argument) if kind == "AT_LEAST" else MIN_OCCURRENCES.get(kind, 0)
        if len(lines) < minimum:
            found = f"occurs {len(lines)} times" if lines else "is not logged"
            wanted = "exactly" if kind == "EXACTLY_ONE" else "at least"
            hint = " The log may be truncated." if key == "run_stop" else ""
            message = f"{key} {found}; the rules want {wanted} {minimum}.{hint}"
            self.by_key[key][kind] = warning("compliance", message)
        elif kind == "EXACTLY_ONE":
            value = lines[0].value["value"]
            if other := next((x for x in lines[1:] if not _same(x.value["value"], value)), None):
                message = (
                    f"{key} is {short_repr(other.value['value'])} here and {short_repr(value)} "
                    f"on line {lines[0].lineno}; the rules want one value."
                )
                self.by_key[key][kind] = warning("compliance", message, line=other.lineno)


class _ConfigChecker(_Checker):
    """Checks the values known before a run. A rule that needs an unknown value is skipped."""

    ignored_errors = (KeyError,)

    def apply(self, file: RuleFile) -> None:
        self.begin(file)
        self.scope["s"] = {name: x for name, x in self.scope["s"].items() if x is not None}
        known = {line.key: line for line in self.lines}
        for key, rule in file.rules.items():  # a file lists a key after those it depends on
            if key in known:
                self.by_key.pop(key, None)
                self.visit(rule, known[key])


def _same(a: Any, b: Any) -> bool:
    """Like ==, except that NaN equals NaN."""
    return bool(a == b or (a != a and b != b))


def _explain(source: str, line: Line, scope: dict[str, Any]) -> str:
    """Put a failed check into words: what the log says, and what the rule wants."""
    names = scope | {"ll": line, "v": line.value}
    check = ast.parse(source, mode="eval").body
    with suppress(Exception):  # the value may be of a type that the rule cannot calculate with
        if comparison := _comparison(check, names):
            subject, wanted = comparison
            found = short_repr(_evaluate(subject, names))
            return f"{_in_words(subject, line.key)} is {found}; the rule wants {wanted}."
    if VALUE in source:
        found = f"is {short_repr(line.value['value'])}"
    elif _reads_line(check):
        metadata = {k: v for k, v in line.value["metadata"].items() if k not in ("file", "lineno")}
        found = f"has the metadata {short_repr(metadata)}"
    else:
        return f"{line.key} does not fit what came before; the rule wants {_in_words(check, '')}."
    return f"{line.key} {found}; the rule wants {_condition(source, line.key, scope)}."


def _condition(source: str, key: str, scope: dict[str, Any]) -> str:
    """Put a check into words, with the parts that do not depend on the log line evaluated."""

    class Fold(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            if isinstance(node, ast.Subscript | ast.BinOp) and not _reads_line(node):
                with suppress(Exception):
                    if isinstance(value := _evaluate(node, scope), int | float):
                        return ast.Constant(value)
            return self.generic_visit(node)

    return _in_words(Fold().visit(ast.parse(source, mode="eval").body), key)


def _comparison(check: ast.expr, names: dict[str, Any]) -> tuple[ast.expr, str] | None:
    """Split a comparison with a known value into what is compared and what it must be."""
    if not isinstance(check, ast.Compare) or len(check.ops) > 1:
        return None
    left, relation, right = check.left, type(check.ops[0]), check.comparators[0]
    if not _reads_line(left) or _reads_line(right):
        return None
    bound = _evaluate(right, names)
    match left:
        case ast.Call(func=ast.Name("abs"), args=[ast.BinOp(subject, ast.Sub(), centre)]):
            return subject, f"{short_repr(_evaluate(centre, names))}, to within {short_repr(bound)}"
        case ast.BinOp(subject, ast.Mult(), ast.Constant(int(factor))) if relation is ast.Eq:
            # The rule compares floats exactly, so find a value whose product equals the bound.
            quotient = bound / factor
            neighbours = (math.nextafter(quotient, end) for end in (0, 1))
            candidates = (float(f"{quotient:.12g}"), quotient, *neighbours)
            if exact := [value for value in candidates if value * factor == bound]:
                return subject, short_repr(exact[0])
    return left, RELATIONS[relation] + short_repr(bound)


def _reads_line(node: ast.AST) -> bool:
    return any(isinstance(part, ast.Name) and part.id in ("v", "ll") for part in ast.walk(node))


def _evaluate(node: ast.expr, names: dict[str, Any]) -> Any:
    return eval(compile(ast.Expression(node), "<rule>", "eval"), dict(names))


def _in_words(node: ast.AST, key: str) -> str:
    text = ast.unparse(node).replace("ll.timestamp", f"the time of {key} in ms")
    text = re.sub(r"v\['metadata'\]\['(\w+)'\]", rf"{key}'s \1", text)
    text = re.sub(r"(?:\bs|v\['value'\])\['(\w+)'\]", r"\1", text)
    return text.replace(VALUE, key).replace("v['metadata']", "metadata").replace(" | ", " or ")
