"""The closed division's rule that every run logs a seed of its own."""

from collections.abc import Iterator, Sequence

from trainbench.core.findings import Finding, error, warning
from trainbench.rules.explain import shown
from trainbench.rules.mllog import Log


def check_seeds(logs: Sequence[tuple[str, Log]]) -> Iterator[Finding]:
    """As in the official checker, a seed may recur if another line of source code logs it."""
    by_place: dict[tuple[int, str], str] = {}
    by_value: dict[int, str] = {}
    for name, log in logs:
        events = [event for event in log.events if event.key == "seed"]
        problems = (
            [] if events else [error("seed", "No seed is logged; every run needs one.", name)]
        )
        for event in events:
            try:
                seed = int(event.value)
                place = (seed, repr((event.metadata["file"], event.metadata["lineno"])))
            except (ValueError, TypeError, OverflowError, KeyError):
                message = (
                    f"The seed is {shown(event.value)}; the rules want an integer, with `file` and "
                    "`lineno` in its metadata."
                )
                problems.append(error("seed", message, name, event.line))
                continue
            if place in by_place:
                message = (
                    f"The seed {shown(seed)} is already logged in {by_place[place]}; the rules "
                    "want a new seed for every run, logged once."
                )
                problems.append(error("seed", message, name, event.line))
            elif by_value.setdefault(seed, name) != name:
                message = f"The seed {shown(seed)} is also used in {by_value[seed]}."
                problems.append(warning("seed", message, name, event.line))
            by_place.setdefault(place, name)
        # Every rank may repeat the mistake, and one finding is enough.
        yield from sorted(problems, key=lambda finding: finding.level != "error")[:1]
