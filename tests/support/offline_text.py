"""A text to train on for machines that cannot download Shakespeare."""

import json
import sysconfig
from pathlib import Path

from trainbench.config.text import text_data


def write_offline_config(folder):
    """Write a config folder in which `shakespeare` is about 4 MB of Python's standard library."""
    (folder / "data").mkdir(parents=True)
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = folder / "text.txt"
    source = "".join(file.read_text("ascii", errors="ignore") for file in files)
    # With the indentation left in, a briefly trained model would answer only with spaces.
    text.write_text(" ".join(source.split()))
    (folder / "data/shakespeare.yaml").write_text(json.dumps(text_data(text, None), default=str))
    return folder
