"""Data sets for the systems of scripted_systems."""

from statistics import fmean

from trainbench.inference.dataset import Dataset
from trainbench.inference.samples import Sample


class Numbers(Dataset):
    """A file with a number on each line. The right answer is its double."""

    def __init__(self, path):
        self.path = path

    def samples(self):
        return [Sample(int(line), answer=2 * int(line)) for line in self.path.read_text().split()]

    def score_names(self):
        return "right", "largest"

    def score(self, samples, outputs):
        right = fmean(one.answer == output for one, output in zip(samples, outputs, strict=True))
        return {"right": 100 * right, "largest": max(outputs)}


class Rescored(Numbers):
    def score(self, samples, outputs):
        return super().score(samples, outputs) | {"smallest": min(outputs)}


class Condensed(Numbers):
    def condensed(self, sample, output):
        return output + 1
