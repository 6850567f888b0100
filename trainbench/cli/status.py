from trainbench.cli.options import SeriesDir


def status(path: SeriesDir) -> None:
    """Say where a series or study stands, with its result so far.

    Example: trainbench status results/my-series
    """
    from trainbench.jobs.job import Stop
    from trainbench.jobs.kinds import kind_of, open_folder
    from trainbench.report.terminal import console
    from trainbench.series.handover import job_state

    folder, out = open_folder(path), console()
    job, kind = job_state(folder), kind_of(folder)
    if not folder.remaining():
        out.print(f"finished: {folder.progress()} done")
    elif folder.is_driven() or (job and job.active):
        waiting, (overall, current) = job is not None and job.waiting, kind.under_way(folder)
        out.print(f"{'queued' if waiting else 'running'}: {overall}")
        if job and job.active:
            out.print(job.text)
        if not waiting:
            out.print(current)
    else:
        ending = "cancelled" if folder.cancel_file.exists() else "stopped"
        out.print(f"{ending}: {folder.progress()} done")
        if folder.stop_file.exists() and not folder.cancel_file.exists():
            out.print(Stop.load(folder.stop_file).message)
        out.print(f"`trainbench resume {folder.path}` carries on.")
    if folder.has_result():
        kind.show(folder)
