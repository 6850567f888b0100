"""The manual's first steps, really run from an installed wheel."""

import os
import subprocess
import sys

import pytest
from support import ROOT
from support.manual import blocks_in


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_the_first_run_and_the_python_example_work_from_a_wheel(tmp_path, data_cache):
    site, folder = tmp_path / "site", tmp_path / "work"
    subprocess.run([sys.executable, "-m", "build", "-w", "-o", tmp_path, ROOT], check=True)
    install = "-m", "pip", "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl")
    subprocess.run([sys.executable, *install], check=True)
    folder.mkdir()
    (folder / "example.py").write_text(*blocks_in(ROOT / "docs/reference/python.md", "python"))
    *_, own_benchmark, its_runs = blocks_in(ROOT / "docs/how-to/first-run.md", "sh")
    env = os.environ | {
        "PYTHONPATH": str(site),
        "PATH": f"{site}/bin:{sys.prefix}/bin:{os.environ['PATH']}",
        "TRAINBENCH_DATA": str(data_cache),
    }
    command = ["bash", "-ec", f"{own_benchmark}{its_runs}python example.py\n"]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Result mine: valid" in done.stdout and "Result B against A" in done.stdout
    assert (folder / "results/after/report.html").exists()
