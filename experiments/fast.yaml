# Our own small point model: an ensemble of three, tuned by cross-validation over KITTI's training drives.
model:
  encoder:
    class_path: FastEncoder
    init_args: {members: 3}
  head:
    class_path: CommitteeHead
    init_args: {temperature: 1.3}
  contrastive_weight: 0.5
  optimiser: muon
  lr: 1.0e-3
  rise: 0.1
  weight_decay: 0.25
data:
  sampler: in_batch
  batch_size: 32
  views: 4
  negatives: 12
  augmentation: {mirror: true, scale: 0.1, gain: 0.2, jitter_m: 0.01, thin: 0.3, occlude: 0.3, fade: 0.5}
trainer:
  max_epochs: 200
