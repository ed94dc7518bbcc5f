description: Max, mean and CT3D's channel-wise pooling in RTMM, on a Point-Transformer shrunk for a CPU.
program: reid_lightning
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, "${args_json}"]
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  base: {value: point_transformer}
  model.head.pooling: {values: [max, mean, channel_wise]}
  model.encoder.points: {value: 16}
  model.encoder.resampling: {value: distinct}
  model.optimiser: {value: muon}
  model.rise: {value: 0.1}
  data.sampler: {value: in_batch}
  data.negatives: {value: 1}
  data.batch_size: {value: 24}
  data.gallery_identities: {value: 0}
  trainer.max_epochs: {value: 12}
  seed_everything: {values: [66, 67, 68]}
