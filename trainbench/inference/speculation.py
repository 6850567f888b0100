"""Asking a server whether it uses speculative decoding. Only some servers reveal it."""

import os
import re
import urllib.request
from contextlib import suppress
from http.client import HTTPException

from trainbench.config.inference import System

TIMEOUT_S = 5
MAX_BYTES = 2**24
NOT_ZERO = r"(\{.*\})? +(?!0(\.0*)?\s)[\d.e+]+\s"  # a Prometheus metric's labels and value
# The pages of a server, and what in each shows speculative decoding.
SIGNS = {
    "metrics": rf"(?m)^(vllm:spec_decode_num_draft_tokens\w*(?<!_created)|sglang:spec_accept_rate)"
    rf"{NOT_ZERO}",
    "get_server_info": r'"speculative_algorithm": *"(?!None")',  # SGLang
    "slots": r'"speculative": *true',  # llama.cpp
    "info": r'"speculate": *[1-9]',  # Text Generation Inference
}
# The options that switch it on in vLLM, SGLang and llama.cpp.
OPTION = re.compile(r"--speculative[-_](config|algorithm|model)\b|--model-draft\b|(?<!\S)-md\b")


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would take the API key to another host."""

    def redirect_request(self, *_: object) -> None:
        return None


def evidence(system: System) -> str | None:
    """Say what shows it. Call this on a node, after the server has answered some requests."""
    if option := OPTION.search(" ".join(system.serve or [])):
        return f"system.serve has {option[0]}"
    if not (url := system.options.get("url")):
        return None
    root = re.sub(r"(/v1)?(/chat)?(/completions)?/*$", "", url)
    key = os.environ.get(system.options.get("api_key_env") or "", "").strip()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), _NoRedirects)
    opener.addheaders += [("Authorization", f"Bearer {key}")] if key else []
    for page, sign in SIGNS.items():
        with (
            suppress(OSError, HTTPException),  # most servers lack most of these pages
            opener.open(f"{root}/{page}", timeout=TIMEOUT_S) as response,
        ):
            if re.search(sign, response.read(MAX_BYTES).decode(errors="replace")):
                return f"its page /{page} says so"
    return None
