# The CT3D box refiner, at the size and with the losses of the authors' release.
model:
  class_path: RefinementTask
  init_args:
    lr: 3.5e-5  # the peak is 3.5e-4, as for its three-class model
data:
  class_path: RefinementDataModule
  init_args:
    batch_size: 384
trainer:
  max_epochs: 100
  gradient_clip_val: 10.0
