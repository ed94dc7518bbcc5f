description: Uniform negatives, the paper's density-matched ones (Algorithm 1), and in-batch pairs.
program: reid_lightning
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, "${args_json}"]
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  base: {value: point_transformer}
  data.sampler: {values: [uniform, density, in_batch]}
  # Read by in_batch alone. RTMM cannot afford every pair of 1024 identities.
  data.negatives: {value: 1}
