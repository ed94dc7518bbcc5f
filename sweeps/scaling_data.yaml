description: A growing share of the training identities. The epochs are fixed, so the steps grow with it.
program: reid_lightning
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, "${args_json}"]
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  base: {value: point_transformer}
  data.train_share: {values: [0.125, 0.25, 0.5, 1.0]}
