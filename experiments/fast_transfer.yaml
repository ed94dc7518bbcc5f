# `fast` for those with no labels: train it on simulated data, and use it on real.
base: fast
model:
  head.margin: 0.6  # real traffic is less varied than the simulator's; chosen on KITTI's training drives
data:
  intensity: false
  false_positives: false
  augmentation: {scale: 0.05, jitter_m: 0.02, shift_m: 0.05, turn_rad: 0.03, flip: 0.02, occlude: 0.5, fade: 0.0}
trainer:
  max_epochs: -1
  max_steps: 5000
