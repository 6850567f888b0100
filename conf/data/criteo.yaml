name: criteo
supplied:
  - what: Criteo's terabyte click logs, as multi-hot files (3.8 TB)
    how: >-
      Give https://training.mlcommons-storage.org/metadata/dlrmv2-preprocessed-criteo-click-logs-reference.uri
      to the script of github.com/mlcommons/r2-downloader. The download without "-reference" in
      its name has another format.
    files: ["day_*_dense.npy", "day_*_labels.npy", "day_*_sparse_multi_hot.npz", day_23_sparse_multi_hot.npz]
    required: ["day_{0..23}_{dense.npy,labels.npy,sparse_multi_hot.npz}"]
