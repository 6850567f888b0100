"""LibriSpeech for Whisper, in the clips of up to 30 seconds that the reference makes of it."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainbench.core.errors import BadInput
from trainbench.core.importing import needing
from trainbench.inference.dataset import Dataset, existing
from trainbench.inference.examples import spoken_sentences
from trainbench.inference.hub import loading_from
from trainbench.inference.samples import Sample

with needing("presets"):
    from torchmetrics.functional.text import word_error_rate
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer
    from transformers.utils.hub import cached_file

MAX_SECONDS = 30
UNSCORED = re.compile(r"[^a-z0-9 '$%+-]")  # the reference drops these before it normalises
MAX_COMPOUND = 3  # this many words count as correct if the other text writes them as one


class LibriSpeech(Dataset):
    """A system gets a WAV file's path, and answers with its transcript."""

    def __init__(self, path: Path, normalizer: str | None = None) -> None:
        self.path, self.normalize = path, _normalizer_of(normalizer or "openai/whisper-large-v3")

    def samples(self) -> list[Sample]:
        manifest = self.path / "dev-all-repack.json" if self.path.is_dir() else self.path
        clips = json.loads(manifest.read_bytes())
        if not isinstance(clips, list):
            raise BadInput(f"{manifest} is not a list of clips, as dev-all-repack.json is.")
        return [
            Sample(_located(Path(clip["files"][0]["fname"]), manifest.parent), clip["transcript"])
            for clip in clips
            if clip["original_duration"] <= MAX_SECONDS
        ]

    def score_names(self) -> Sequence[str]:
        return ("word_accuracy", "wer")

    def score(self, samples: Sequence[Sample], outputs: Sequence[Any]) -> dict[str, float]:
        said = [self._words(sample.answer) for sample in samples]
        pairs = [_joined(*pair) for pair in zip(map(self._words, outputs), said, strict=True)]
        heard, expected = ([" ".join(words) for words in side] for side in zip(*pairs, strict=True))
        errors = round(float(word_error_rate(heard, expected)) * sum(len(p[1]) for p in pairs))
        rate = 100 * errors / sum(map(len, said))  # of the words before any were joined
        return {"word_accuracy": 100 - rate, "wer": rate}

    def _words(self, text: Any) -> list[str]:
        return list(self.normalize(UNSCORED.sub("", str(text).lower())).split())


class SpokenSentences(LibriSpeech):
    """Generated sentences, which espeak-ng speaks."""

    def __init__(self, normalizer: str, sentences: int) -> None:
        self.normalize, self.sentences = _normalizer_of(normalizer), sentences

    def samples(self) -> list[Sample]:
        return spoken_sentences(self.sentences)


def _normalizer_of(model: str) -> Any:
    """Whisper's normaliser of English, with the list of spellings that comes with a model."""
    with loading_from(model, "dataset.normalizer") as source:
        spellings = Path(str(cached_file(source, "normalizer.json"))).read_bytes()
        return EnglishTextNormalizer(json.loads(spellings))


def _located(file: Path, folder: Path) -> Path:
    """A manifest has the paths of the machine that made it, so look beside it first."""
    beside = folder / file.parent.name / file.name
    return beside if beside.is_file() else existing(folder / file)


def _joined(heard: list[str], said: list[str]) -> tuple[list[str], list[str]]:
    """Join the words of one text that are a single word at the same place in the other."""
    heard, said, place = list(heard), list(said), 0
    while place < min(len(heard), len(said)):
        for count in range(2, MAX_COMPOUND + 1):
            for words, other in ((said, heard), (heard, said)):
                if "".join(words[place : place + count]) == other[place]:
                    words[place : place + count] = [other[place]]
        place += 1
    return heard, said
