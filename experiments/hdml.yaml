# Hardness-aware deep metric learning on the fast encoder.
model:
  class_path: HDMLTask
  init_args:
    encoder:
      class_path: FastEncoder
      init_args: {dim: 128}
    sphere: true
    n_pair_negatives: 6
    optimiser: muon
    lr: 1.0e-3
    rise: 0.1
    weight_decay: 0.25
data:
  sampler: in_batch
  batch_size: 32
  views: 4
  negatives: 1
  calibration_share: 0.1
  augmentation: {mirror: true, scale: 0.06, gain: 0.12, jitter_m: 0.01, thin: 0.3, occlude: 0.3, fade: 0.5}
trainer:
  max_epochs: 300
