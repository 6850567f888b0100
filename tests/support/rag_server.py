"""A chat server on loopback whose replies a function chooses, and FRAMES' files in small."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HEADER = ["", "Prompt", "Answer", "wikipedia_link_1", "wikipedia_link_11+", "wiki_links"]


@contextmanager
def chat_server(reply_to):
    """Yields the URL, and the list of requests. Every reply has reasoning, and 7 tokens in all."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def send(self, content_type, text):
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            self.send("application/json", '{"data": [{"id": "scripted"}]}')

        def do_POST(self):
            requests.append(
                body := json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            )
            reply = {"content": reply_to(body["messages"][0]["content"])}
            events = [
                {"choices": [{"delta": {"reasoning": "Hm, {"}}]},
                {"choices": [{"delta": reply, "finish_reason": "stop"}]},
                {"usage": {"completion_tokens": 7}},
            ]
            self.send("text/event-stream", "".join(f"data: {json.dumps(e)}\n\n" for e in events))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()


def write_frames(folder, rows, pages, start="", newline="\n"):
    """`rows` have a question, its answer and two links. `pages` has the HTML for each title."""
    (questions := folder / "frames-benchmark-dataset").mkdir()
    lines = [HEADER, *([str(n), *row, "['unused']"] for n, row in enumerate(rows))]
    text = start + "".join("\t".join(line) + newline for line in lines)
    (questions / "frames_dataset.tsv").write_bytes(text.encode())
    (corpus := folder / "doc_html").mkdir()
    for title, html in pages.items():
        (corpus / f"wiki.{title}.html").write_text(html, encoding="utf-8")
    urls = {f"wiki.{title}": f"wiki/{title}" for title in pages}
    (corpus / "url_mapping.json").write_text(json.dumps(urls))
