name: cc12m
supplied:
  - what: CC12M, encoded (2.2 TB)
    how: >-
      Give https://training.mlcommons-storage.org/metadata/flux-1-cc12m-preprocessed.uri to the
      script of github.com/mlcommons/r2-downloader.
    files: [cc12m_preprocessed/state.json, cc12m_preprocessed/*.arrow]
  - what: The validation images of COCO 2014, encoded (60 GB)
    how: The same downloader has them as flux-1-coco-preprocessed.uri.
    files: [coco_preprocessed/state.json, coco_preprocessed/*.arrow]
  - what: The encodings of an empty caption (2 MB)
    how: The same downloader has them as flux-1-empty-encodings.uri.
    files: [empty_encodings/t5_empty.npy, empty_encodings/clip_empty.npy]
