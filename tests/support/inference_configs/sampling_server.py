"""A server that takes only token ids, and answers B at random, mostly. It listens on loopback."""

import argparse
import asyncio
import itertools
import json
import random

from aiohttp import web

parser = argparse.ArgumentParser()
parser.add_argument("port", type=int)
parser.add_argument("--careless-after", type=int, default=10**9)
options, numbers, rng = parser.parse_args(), itertools.count(), random.Random(0)


async def models(_):
    return web.json_response({"data": [{"id": "sampler"}]})


async def complete(request):
    body = await request.json()
    assert body["temperature"] == 1 and all(isinstance(token, int) for token in body["prompt"])
    is_right = rng.random() < (0.9 if next(numbers) < options.careless_after else 0.4)
    count = rng.randint(10, 30) + 20 * (len(body["prompt"]) > 10)
    words = [f" w{rng.randrange(1000)}" for _ in range(count)]
    events = [{"choices": [{"text": text}]} for text in (*words, " Answer:", f" {'CB'[is_right]}")]
    usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": len(events)}
    events.append({"choices": [{"text": "", "finish_reason": "stop"}], "usage": usage})
    await asyncio.sleep(0.02)
    text = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    return web.Response(text=text, content_type="text/event-stream")


app = web.Application()
app.add_routes([web.get("/v1/models", models), web.post("/v1/completions", complete)])
web.run_app(app, host="127.0.0.1", port=options.port)
