"""Images and recordings that need no download, for the example systems and the tiny presets."""

import itertools
import random
import subprocess
from importlib.resources import files

import numpy as np
from PIL import Image

from trainbench.core.errors import BadInput
from trainbench.inference.samples import Sample

# These photographs ship with libraries that trainbench depends on.
PHOTOGRAPHS = {
    "pagoda": ("sklearn", "datasets/images/china.jpg"),
    "flower": ("sklearn", "datasets/images/flower.jpg"),
    "portrait": ("matplotlib", "mpl-data/sample_data/grace_hopper.jpg"),
}
CROP = 256
PHRASES = (
    ("The doctor", "My brother", "A young woman", "The teacher", "Our neighbor", "The old man"),
    ("found", "opened", "carried", "wanted", "painted", "forgot"),
    ("the little box", "a yellow bag", "the second door", "an empty bottle"),
    ("this morning", "after dinner", "in the garden", "on Monday"),
)


def photograph(name: str) -> Image.Image:
    package, path = PHOTOGRAPHS[name]
    return Image.open(str(files(package) / path))


def crops(count: int) -> list[Sample]:
    rng, samples = random.Random(0), []
    for photo in rng.choices([np.asarray(photograph(name)) for name in PHOTOGRAPHS], k=count):
        top, left = (rng.randrange(side - CROP) for side in photo.shape[:2])
        samples.append(Sample(photo[top : top + CROP, left : left + CROP]))
    return samples


def spoken_sentences(count: int) -> list[Sample]:
    """The contents of WAV files, each with its transcript."""
    sentences = [" ".join(phrases) for phrases in itertools.product(*PHRASES)]
    chosen = random.Random(0).sample(sentences, min(count, len(sentences)))
    return [Sample(_spoken(sentence), answer=sentence) for sentence in chosen]


def _spoken(sentence: str) -> bytes:
    command = ["espeak-ng", "-v", "en-us", "-s", "140", "--stdout", sentence]
    try:
        return subprocess.run(command, capture_output=True, check=True).stdout
    except FileNotFoundError as error:
        raise BadInput(
            "The speech example speaks its sentences with espeak-ng. Install that, or use "
            "system=speech and list your own WAV files in traffic.data."
        ) from error
