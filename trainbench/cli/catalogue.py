from trainbench.cli.options import ConfigDirs


def list_benchmarks(config_dir: ConfigDirs = None) -> None:
    """Show every benchmark with its target, runs, data and what it needs.

    Example: trainbench list
    """
    from trainbench.jobs.catalogue import show_benchmarks

    show_benchmarks(config_dir or [])
