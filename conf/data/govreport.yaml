# GovReport as SCROLLS has it, tokenised and packed by MLCommons, and Llama 2 70B.
name: govreport
supplied:
  - what: GovReport in packed sequences of 8,192 tokens
    how: >-
      MLCommons members download scrolls_gov_report_8k as llama2_70b_lora/README.md of
      github.com/mlcommons/training describes. Move its two .parquet files into data/.
    files: [data/train*.parquet, data/validation*.parquet]
  - what: Llama 2 70B, as safetensors (138 GB)
    how: >-
      Members download Llama2-70b-fused-qkv-mlperf in the same way, and name its folder
      checkpoint. Or accept Meta's licence, then run
      `hf download meta-llama/Llama-2-70b-hf --exclude "*.bin" --local-dir checkpoint`.
    files: [checkpoint/*.safetensors]
