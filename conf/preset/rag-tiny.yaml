# RAG for a CPU: one search for each question, in articles on made-up towns.
scenario: offline
duration_s: 5
limits:
  server: {latency_ms: 3000}
dataset:
  _target_: trainbench.inference.datasets.rag.Towns
accuracy:
  target: 97
  targets: {accuracy: {}, retrieval_recall: {}}
traffic: {output_tokens: 16}
system:
  _target_: trainbench.inference.systems.rag.Rag
  embedder: sentence-transformers/all-MiniLM-L6-v2
  reranker: cross-encoder/ms-marco-MiniLM-L6-v2
  model: google/flan-t5-small
  retrieved: 5
  kept: 2
  reference:
    _target_: trainbench.inference.systems.rag.Rag
    embedder: sentence-transformers/all-MiniLM-L6-v2
    reranker: cross-encoder/ms-marco-MiniLM-L6-v2
    model: google/flan-t5-small
    retrieved: 5
    kept: 2
