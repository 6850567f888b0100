"""Speech to text with a model such as Whisper. The answer is the transcript."""

import io
import itertools
import random
import subprocess
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.io import wavfile
from scipy.signal import resample_poly

from trainbench.core.errors import BadInput
from trainbench.inference.samples import Sample
from trainbench.inference.systems.pretrained import Pretrained

PHRASES = (
    ("The doctor", "My brother", "A young woman", "The teacher", "Our neighbor", "The old man"),
    ("found", "opened", "carried", "wanted", "painted", "forgot"),
    ("the little box", "a yellow bag", "the second door", "an empty bottle"),
    ("this morning", "after dinner", "in the garden", "on Monday"),
)


class Speech(Pretrained):
    loader = "AutoModelForSpeechSeq2Seq"

    @cached_property
    def processor(self) -> Any:
        return self.load_part("AutoProcessor")

    def samples(self, count: int) -> list[Sample]:
        sentences = [" ".join(phrases) for phrases in itertools.product(*PHRASES)]
        chosen = random.Random(0).sample(sentences, min(count, len(sentences)))
        return [Sample(_spoken(sentence), answer=sentence) for sentence in chosen]

    def prepare(self, sample: Sample) -> torch.Tensor:
        is_file = isinstance(sample.input, str)
        rate, sound = wavfile.read(sample.input if is_file else io.BytesIO(sample.input))
        if sound.dtype.kind != "f":
            span = np.iinfo(sound.dtype)
            sound = (sound.astype(float) - span.min) / (span.max - span.min) * 2 - 1
        wanted = self.processor.feature_extractor.sampling_rate
        sound = resample_poly(sound.reshape(len(sound), -1).mean(1), wanted, rate)
        features = self.processor(sound, sampling_rate=wanted, return_tensors="pt").input_features
        return torch.as_tensor(features[0], dtype=self.dtype)

    @torch.inference_mode()
    def predict(self, recordings: list[torch.Tensor]) -> list[str]:
        tokens = self.model.generate(torch.stack(recordings).to(self.device))
        return list(self.processor.batch_decode(tokens, skip_special_tokens=True))


def _spoken(sentence: str) -> bytes:
    command = ["espeak-ng", "-v", "en-us", "-s", "140", "--stdout", sentence]
    try:
        return subprocess.run(command, capture_output=True, check=True).stdout
    except FileNotFoundError as error:
        raise BadInput(
            "The speech example speaks its sentences with espeak-ng. Install that, or list your "
            "own WAV files in traffic.data."
        ) from error
