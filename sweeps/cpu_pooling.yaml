description: Max, mean and CT3D's channel-wise pooling, in `fast`'s encoder.
program: reid_lightning
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, "${args_json}"]
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  base: {value: fast_small}
  model.encoder.pooling: {values: [max, mean, channel_wise]}
  seed_everything: {values: [66, 67, 68]}
