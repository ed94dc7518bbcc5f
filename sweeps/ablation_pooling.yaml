description: How RTMM pools its tokens. channel_wise is CT3D's decoder.
program: reid_lightning
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, "${args_json}"]
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  base: {value: point_transformer}
  model.head.pooling: {values: [max_mean, max, mean, channel_wise]}
