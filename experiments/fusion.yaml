# Points and image together, small enough for a CPU: the fast encoder beside a pretrained ResNet-18.
model:
  encoder:
    class_path: FusionEncoder
    init_args:
      points: FastEncoder
      image:
        class_path: ImageEncoder
        init_args: {backbone: resnet18.a1_in1k, image_px: 32}
  head: FusionHead
  lr: 2.0e-4
  rise: 0.1
  weight_decay: 0.05
data:
  sampler: in_batch
  batch_size: 32
  views: 2
  augmentation: {mirror: true, scale: 0.1, gain: 0.2, jitter_m: 0.01, thin: 0.3, occlude: 0.3, fade: 0.5, zoom: 0.2, drop_modality: 0.15}
trainer:
  max_epochs: 30
