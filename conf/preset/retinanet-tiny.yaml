# The tiny variant of retinanet: DETR finds a person and a tie in collages of sample photographs.
scenario: offline
duration_s: 10
limits:
  server: {latency_ms: 6000}
dataset:
  _target_: trainbench.inference.datasets.vision.Collages
  images: 16
accuracy:
  targets:
    map: {}
system:
  _target_: trainbench.inference.systems.transformers_system.for_task
  task: object-detection
  model: facebook/detr-resnet-50
  reference: {model: facebook/detr-resnet-50, dtype: float32}
  max_batch: 4
  processing: {size: {height: 320, width: 320}}
  decoding: {threshold: 0.05}
  # This model names timm's ResNet-50, which needs torchvision. Load Transformers' own in its place.
  loading:
    config: {backbone_config: {model_type: resnet, out_features: [stage4]}}
    key_mapping:
      model.conv1: model.embedder.embedder.convolution
      model.bn1: model.embedder.embedder.normalization
      model.layer1: model.encoder.stages.0.layers
      model.layer2: model.encoder.stages.1.layers
      model.layer3: model.encoder.stages.2.layers
      model.layer4: model.encoder.stages.3.layers
      conv1: layer.0.convolution
      bn1: layer.0.normalization
      conv2: layer.1.convolution
      bn2: layer.1.normalization
      conv3: layer.2.convolution
      bn3: layer.2.normalization
      downsample.0: shortcut.convolution
      downsample.1: shortcut.normalization
