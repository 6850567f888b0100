"""A server with OpenAI's streaming API and known delays. By default it listens on loopback."""

import argparse
import asyncio
import itertools
import json
import os
from pathlib import Path

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def whole(status, content):
    body = json.dumps(content).encode()
    head = f"HTTP/1.1 {status} X\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return head.encode() + b"\r\n\r\n" + body


def chunk(event):
    if isinstance(event, dict) and "choices" in event:
        event["object"] = "chat.completion.chunk"
    data = b"data: " + (event if isinstance(event, bytes) else json.dumps(event).encode()) + b"\n\n"
    return b"%x\r\n%s\r\n" % (len(data), data)


def delta(finish_reason=None, **fields):
    return chunk({"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]})


class Server:
    def __init__(self, options):
        self.options, self.seen, self.numbers = options, set(), itertools.count(1)
        self.free = [0.0] * options.slots  # when each slot is, so that a late wake-up costs nothing

    async def connection(self, reader, writer):
        turns = itertools.count()
        try:
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                headers = dict(line.lower().split(": ", 1) for line in head.splitlines()[1:-1])
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                key = os.environ.get("SCRIPTED_PASS", "").lower()
                if key and headers.get("authorization") != f"bearer {key}":
                    print("Refused:", head, flush=True)
                    writer.write(whole(401, {"error": f"Wrong key in {head}"}))
                elif head.startswith("GET"):
                    writer.write(
                        whole(200, {"data": [{"id": name} for name in self.options.lists]})
                    )
                elif next(turns) and self.options.one_use:
                    return writer.close()
                else:
                    self.record(json.loads(body), headers)
                    await self.answer(json.loads(body), writer)
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    def record(self, request, headers):
        if self.options.record:
            seen = {"at": asyncio.get_running_loop().time(), "session": headers.get("x-session-id")}
            with self.options.record.open("a") as file:
                print(json.dumps(request | seen), file=file)

    async def answer(self, request, writer):
        options, clock = self.options, asyncio.get_running_loop().time
        prompt = str(request["messages"][0]["content"])
        tokens = request.get("max_tokens") or request["max_completion_tokens"]
        tokens = min(tokens, options.most)
        number = next(self.numbers)
        fault = options.fault if number > options.after and number % options.every == 0 else None
        if fault == "refuse":
            return writer.write(whole(429, {"error": "Too many requests"}))
        writer.write(HEAD + delta(role="assistant", content=""))
        if fault == "hang":
            await asyncio.sleep(60)
        is_seen = prompt in self.seen
        ttft = 0 if options.cache and is_seen else options.ttft
        if options.cache or options.reports_cache:
            self.seen.add(prompt)
        slowness = 2 if options.slow_every and number % options.slow_every == 0 else 1
        first, tpot = max(min(self.free), clock()) + slowness * ttft, slowness * options.tpot
        self.free[self.free.index(min(self.free))] = first + tpot * (tokens - 1)
        step, held = options.tokens_per_chunk, b""
        for token in range(0, 1 if fault == "one_token" else tokens, step):
            due = first + tpot * (token + step - 1 if token else 0)
            await asyncio.sleep(max(due - clock(), 0))
            if options.buffer and token + step < tokens:
                held += delta(content=f" w{len(prompt) + token}")
                continue
            field = "reasoning_content" if token < options.reasoning else "content"
            writer.write(held + delta(**{field: f" w{len(prompt) + token}"}))
            if fault in ("cut", "error"):
                event = chunk({"error": "Out of memory"}) if fault == "error" else b""
                return writer.write(event + b"0\r\n\r\n")
            if fault == "abort" and token:
                return writer.write(delta("abort") + chunk(b"[DONE]") + b"0\r\n\r\n")
        if options.calls:
            parts = (
                {"name": "bash", "arguments": '{"command": "'},
                {"arguments": options.calls + '"}'},
            )
            writer.writelines(delta(tool_calls=[{"index": 0, "function": part}]) for part in parts)
        count = 1 if fault == "one_token" else tokens + options.hidden
        usage = {
            "prompt_tokens": min(options.template + len(prompt.split()), options.context),
            "completion_tokens": count,
        }
        if options.reports_cache:
            usage["prompt_tokens_details"] = {"cached_tokens": usage["prompt_tokens"] * is_seen}
        last = {"choices": [], "usage": usage, "model": options.states or request.get("model")}
        ending = delta("length") + chunk(last) + chunk(b"[DONE]")
        return writer.write(ending + b"0\r\n\r\n")


async def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("port", type=int)
    parser.add_argument("--ttft", type=float, default=0)
    parser.add_argument("--tpot", type=float, default=0)
    parser.add_argument("--slots", type=int, default=256)
    parser.add_argument("--tokens-per-chunk", type=int, default=1)
    parser.add_argument("--cache", action="store_true")
    parser.add_argument("--reports-cache", action="store_true", help="Without being quicker.")
    parser.add_argument("--hidden", type=int, default=0, help="Tokens counted and not streamed.")
    parser.add_argument("--reasoning", type=int, default=0, help="Tokens before the answer.")
    parser.add_argument("--buffer", action="store_true", help="Send each answer at its end.")
    parser.add_argument("--most", type=int, default=10**9, help="The longest answer.")
    parser.add_argument("--context", type=int, default=10**9, help="The longest prompt.")
    parser.add_argument("--template", type=int, default=0, help="Tokens added to each prompt.")
    parser.add_argument("--slow-every", type=int, default=0, help="These take twice as long.")
    parser.add_argument("--one-use", action="store_true", help="Drop a reused connection.")
    parser.add_argument("--fault", choices=["refuse", "hang", "cut", "error", "abort", "one_token"])
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--speculative-config", help="Has no effect.")
    parser.add_argument("--calls", help="End each answer with this command for the tool bash.")
    parser.add_argument("--record", type=Path, help="A file for the requests.")
    parser.add_argument("--lists", nargs="+", default=["scripted"], help="The listed models.")
    parser.add_argument("--states", help="The model that answers name, if not the requested one.")
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--after", type=int, default=0)
    options = parser.parse_args()
    connection = Server(options).connection
    server = await asyncio.start_server(connection, options.host, options.port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
