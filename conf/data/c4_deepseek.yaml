# C4 by Google and AllenAI (ODC-BY), tokenised for Llama 3.1 by MLCommons, and DeepSeek-V3.
name: c4_deepseek
supplied:
  - what: C4 in Megatron's indexed format, with Llama 3.1's tokenizer
    how: >-
      Download llama-3-1-8b-preprocessed-c4-dataset with MLCommons' R2 downloader, as
      small_llm_pretraining/nemo/README.md of github.com/mlcommons/training describes.
    files:
      - c4-train.en_6_text_document.bin
      - c4-train.en_6_text_document.idx
      - c4-validation-91205-samples.en_text_document.bin
      - c4-validation-91205-samples.en_text_document.idx
  - what: The reference's initial DeepSeek-V3, as BF16 safetensors (1.4 TB)
    how: >-
      MLCommons members download deepseekv3_checkpoint_bf16.uri, as llm_moe_pretraining of
      github.com/mlcommons/training describes. Name its folder checkpoint, and do not convert it.
      DeepSeek's own release is another checkpoint, and in FP8.
    files: [checkpoint/*.safetensors]
