# The CT3D box refiner, at a size that trains on a CPU.
model:
  class_path: RefinementTask
  init_args:
    points: 96
    dim: 64
    layers: 1
    offsets: compressed
    intensity: false
    dropout: 0.0
    passes: 2
    foreground_iou: 0.1
    box_loss: faces
    confidence_weight: 0.2
    optimiser: muon
    lr: 4.0e-4
    rise: 0.1
data:
  class_path: RefinementDataModule
  init_args:
    batch_size: 64
    training_points: 32
trainer:
  max_epochs: 7
  check_val_every_n_epoch: 3
