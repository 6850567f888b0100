"""The search of a RAG pipeline: cut pages into passages, index them, retrieve and rerank."""

import hashlib
import io
import re
import threading
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic_core import from_json, to_json

from trainbench.core.files import write_atomically
from trainbench.core.importing import needing
from trainbench.data.cache import cache_root
from trainbench.inference.datasets.rag import Page
from trainbench.inference.samples import Sample
from trainbench.inference.stages import stage
from trainbench.inference.systems.pretrained import Pretrained
from trainbench.inference.systems.transformers_system import FeatureExtraction, Task, TextRanking

with needing("presets"):
    import faiss
    from bs4 import BeautifulSoup

# The reference's settings. MLPerf's rules fix those of the HNSW index.
PASSAGE_CHARACTERS, OVERLAP = 768, 32
HNSW_LINKS, EF_CONSTRUCTION, EF_SEARCH = 32, 200, 100
QUERY_TOKENS, PASSAGE_TOKENS = 32, 512  # what ColBERT reads
NOT_CONTENT = (
    "script, style, nav, header, footer, #mw-navigation, #catlinks, #toc, .ambox, .catlinks, "
    ".citation, .dablink, .edit-section, .editlink, .external-links, .hatnote, .image-metadata, "
    ".mw-editsection, .navbox, .navigation-box, .reference, .rellink, .thumbcaption .metadata, "
    ".tmbox, .toc"
)
CONTENT = (  # the first of these that a page has
    *("#mw-content-text .mw-parser-output", "#mw-content-text"),
    *("main", "article", ".content", "#content", "body"),
)
INDEX_FORMAT = b"1"  # change it with anything above, so that cached indexes are made again
EMBEDDING_BATCH = 64


class Passage(NamedTuple):
    url: str
    text: str


def passages_of(page: Page) -> list[Passage]:
    soup = BeautifulSoup(page.html, "lxml")
    for element in soup.select(NOT_CONTENT):
        element.extract()
    content = next(filter(None, map(soup.select_one, CONTENT)), soup)
    text = unicodedata.normalize("NFKC", content.get_text(" ", strip=True))
    text = " ".join(text.replace("\N{ZERO WIDTH SPACE}", " ").split())
    text = re.sub(r"(?<=[.!?,:;])(?=[A-Za-z])", " ", text)
    text = re.sub(r"(\w+-) (\w+)", r"\1\2", text)
    stride = PASSAGE_CHARACTERS - OVERLAP if len(text) > PASSAGE_CHARACTERS else PASSAGE_CHARACTERS
    cuts = (text[start : start + PASSAGE_CHARACTERS] for start in range(0, len(text), stride))
    return [Passage(page.url, cut.strip()) for cut in cuts]


class LateInteraction(Pretrained):
    """ColBERT as the reference runs it: on the encoder's states, without their projection."""

    loader = "AutoModel"

    @torch.inference_mode()
    def scores(self, query: str, passages: Sequence[str]) -> torch.Tensor:
        (of_query,), _ = self._states([query], QUERY_TOKENS)
        of_passages, mask = self._states(passages, PASSAGE_TOKENS)
        similarity: torch.Tensor = of_passages @ of_query.T
        return similarity.masked_fill(mask[..., None] == 0, -torch.inf).amax(1).float().sum(1)

    def _states(self, texts: Sequence[str], limit: int) -> tuple[torch.Tensor, torch.Tensor]:
        batch = self.tokenizer(
            list(texts), truncation=True, max_length=limit, padding=True, return_tensors="pt"
        ).to(self.device)
        return self.model(**batch).last_hidden_state, batch.attention_mask


class CrossEncoder(TextRanking):
    def scores(self, query: str, passages: Sequence[str]) -> torch.Tensor:
        return _run(self, [(query, passage) for passage in passages])


RERANKERS: dict[str, type[LateInteraction | CrossEncoder]] = {
    "late-interaction": LateInteraction,
    "cross-encoder": CrossEncoder,
}


def _run(task: Task, inputs: Sequence[Any]) -> torch.Tensor:
    outputs: torch.Tensor = task.predict([task.prepare(Sample(one)) for one in inputs])
    return outputs.cpu()


class Retriever:
    """Threads take turns at each model, and a stage's time includes that wait."""

    def __init__(
        self,
        pages: Callable[[], Iterable[Page]],
        embedder: FeatureExtraction,
        reranker: LateInteraction | CrossEncoder,
    ) -> None:
        self._embedder, self._reranker = embedder, reranker
        self._embedding, self._reranking = threading.Lock(), threading.Lock()
        # Each test is a new process, and indexing takes long. The key has an embedding, so that
        # other weights get another index even under the same name.
        key = hashlib.sha256(INDEX_FORMAT + _run(embedder, ["index"]).numpy().tobytes())
        for page in pages():
            key.update(to_json(page))
        if not (file := cache_root() / "rag-indexes" / f"{key.hexdigest()[:16]}.npz").exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, self._indexed(pages()))
        with np.load(file) as stored:
            self._passages = [Passage(*row) for row in from_json(stored["passages"].tobytes())]
            self._index = faiss.deserialize_index(stored["index"])

    def _indexed(self, pages: Iterable[Page]) -> bytes:
        passages = [passage for page in pages for passage in passages_of(page)]
        texts, starts = [p.text for p in passages], range(0, len(passages), EMBEDDING_BATCH)
        vectors = torch.cat([_run(self._embedder, texts[s : s + EMBEDDING_BATCH]) for s in starts])
        index = faiss.IndexHNSWFlat(vectors.shape[1], HNSW_LINKS)
        index.hnsw.efConstruction, index.hnsw.efSearch = EF_CONSTRUCTION, EF_SEARCH
        index.add(vectors.numpy())
        rows = np.frombuffer(to_json(passages), np.uint8)
        np.savez(content := io.BytesIO(), passages=rows, index=faiss.serialize_index(index))
        return content.getvalue()

    def search(self, query: str, retrieved: int, kept: int) -> list[Passage]:
        """Find the `retrieved` nearest passages, and return those `kept` that rerank best."""
        with stage("embed"), self._embedding:
            vector = _run(self._embedder, [query]).numpy()
        with stage("retrieve"):
            _, (rows,) = self._index.search(vector, retrieved)
            found = [self._passages[row] for row in rows if row >= 0]
        if len(found) <= kept:
            return found
        with stage("rerank"), self._reranking:
            scores = self._reranker.scores(query, [passage.text for passage in found])
            return [found[place] for place in scores.topk(kept).indices.tolist()]
