name: igbh
supplied:
  - what: IGBH-Full (2.2 TB), compressed and split
    how: >-
      In retired_benchmarks/rgat of github.com/mlcommons/training, run download_igbh_full.sh, then
      split_seeds.py and compress_graph.py with --dataset_size=full, the second also with
      --layout=CSC --use_fp16. The folder is the one named full/processed.
    files:
      - "*/node_feat_fp16.pt"
      - paper/node_label_2K.npy
      - CSC/*/indptr.pt
      - CSC/*/indices.pt
      - train_idx.pt
      - val_idx.pt
    required:
      - "{paper,author,institute,fos,journal,conference}/node_feat_fp16.pt"
      - CSC/paper__{cites__paper,written_by__author,topic__fos}/{indptr,indices}.pt
      - CSC/paper__{published__journal,venue__conference}/{indptr,indices}.pt
      - CSC/{author__affiliated_to__institute,institute__rev_affiliated_to__author}/{indptr,indices}.pt
      - CSC/{author__rev_written_by,fos__rev_topic}__paper/{indptr,indices}.pt
      - CSC/{journal__rev_published,conference__rev_venue}__paper/{indptr,indices}.pt
