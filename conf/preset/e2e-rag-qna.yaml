# MLPerf Inference's RAG question answering, on FRAMES. The language models run on servers:
# system.url has GPT-OSS-120B, system.grader_url GPT-OSS-20B, and dataset.judge.url Llama 3.1 8B.
scenario: offline
rules:
  model: e2e-rag-qna
  samples: 824
  datacenter: [offline]
  targets: [97]
  system_departure: the pipeline has prompts of its own, and replays no recorded responses
dataset:
  _target_: trainbench.inference.datasets.rag.Frames
  judge: {url: null, model: null, api_key_env: null}
  judge_prompt: null
accuracy:
  target: 97
  targets:
    accuracy: {reference: 35}
    answer_tokens: {reference: 273.81, at_least: 90, at_most: 110}
traffic: {output_tokens: 10240}
sampling: {temperature: 1, top_p: 1}
system:
  _target_: trainbench.inference.systems.rag.Rag
  embedder: intfloat/e5-base-v2
  reranker: colbert-ir/colbertv2.0
  reranking: late-interaction
  hops: 4  # the reference's five iterations: it answers in the last one
  workers: 10
any_system: {loaded_samples: 824, timeout_s: 1800}
