"""Systems under test with known behaviour, good and bad."""

import ctypes
import itertools
import json
import os
import time

from trainbench.inference.samples import Sample


class Doubler:
    """Doubles numbers. `fault` strikes the calls from number `after` on."""

    def __init__(self, delay_s=0.0, wrong_every=0, cache=False, fault=None, after=0):
        self.delay_s, self.wrong_every, self.fault, self.after = delay_s, wrong_every, fault, after
        self.seen, self.calls = set() if cache else None, itertools.count()

    def samples(self, count):
        return [Sample(number, answer=2 * number) for number in range(count)]

    def prepare(self, sample):
        if self.fault == "unreadable" and sample.input == 0:
            raise OSError("a damaged file")
        if self.fault == "unready" and sample.input == 0:
            time.sleep(3600)
        return sample.input

    def predict(self, numbers):
        fault = self.fault if next(self.calls) >= self.after else None
        if self.delay_s and not (self.seen and self.seen.issuperset(numbers)):
            time.sleep(self.delay_s)
        if self.seen is not None:
            self.seen.update(numbers)
        if fault == "raise":
            raise RuntimeError("out of order")
        if fault == "hang":
            time.sleep(3600)
        if fault == "freeze":
            ctypes.PyDLL(None).sleep(3600)  # holds the interpreter's lock
        if fault == "crash":
            os.abort()
        if fault == "twice":
            numbers = numbers * 2
        if fault == "careless":
            return [0] * len(numbers)
        return [-1 if self.wrong_every and n % self.wrong_every == 0 else 2 * n for n in numbers]


class Parser:
    """Reads JSON, or else "A + B", in `prepare` or in `predict`."""

    def __init__(self, early=False):
        self.early = early

    def parse(self, text):
        return json.loads(text)["a"] if "{" in text else sum(map(int, text.split(" + ")))

    def prepare(self, sample):
        return self.parse(sample.input) if self.early else sample.input

    def predict(self, inputs):
        return inputs if self.early else list(map(self.parse, inputs))


class Lazy:
    """Its answers take 10 ms each, but only when they are read."""

    def __init__(self, nested=False):
        self.nested = nested

    def words(self, text):
        time.sleep(0.01)
        yield from text.split()

    def predict(self, texts):
        return [{"words": self.words(one)} if self.nested else self.words(one) for one in texts]


class Talker:
    """Says a word every `step_s`. From call number `after` on it stops after `most` words."""

    def __init__(self, step_s=0.0, most=10**6, after=0):
        self.step_s, self.most, self.after, self.calls = step_s, most, after, itertools.count()

    def generate(self, prompts):
        for step in range(self.most if next(self.calls) >= self.after else 10**6):
            time.sleep(self.step_s)
            yield [f" {len(prompt) + step}" for prompt in prompts]
