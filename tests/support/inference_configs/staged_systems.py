"""Systems that report the stages of their requests."""

import asyncio
import time

from trainbench.inference.stages import report_stage, stage


class Batched:
    """A request's `read` stage takes as many seconds as its number, in two parts."""

    def samples(self, count):
        return list(range(count))

    def predict(self, numbers):
        with stage("sleep"):
            time.sleep(0.002)
        report_stage("read", numbers[0] / 4)
        report_stage("read", 3 * numbers[0] / 4)
        return numbers


class Streamed:
    """Requests overlap, and only the odd ones have a `tool` stage."""

    def samples(self, count):
        return list(range(count))

    async def stream(self, number):
        yield f"{number} "
        await asyncio.sleep(0.002)
        if number % 2:
            await asyncio.to_thread(report_stage, "tool", number)
        yield "done"
