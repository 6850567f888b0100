name: openimages
supplied:
  - what: The MLPerf subset of Open Images V6 (352 GB)
    how: >-
      Install fiftyone with pip, and run download_openimages_mlperf.sh -d FOLDER, in
      retired_benchmarks/retinanet/scripts of github.com/mlcommons/training.
    files:
      - train/labels/openimages-mlperf.json
      - train/data/*.jpg
      - validation/labels/openimages-mlperf.json
      - validation/data/*.jpg
  - what: ResNeXt-50, trained on ImageNet (96 MB)
    how: Download https://download.pytorch.org/models/resnext50_32x4d-7cdf4587.pth.
    files: [resnext50_32x4d-7cdf4587.pth]
