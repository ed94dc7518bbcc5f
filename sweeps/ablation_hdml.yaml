description: HDML's synthetic negatives against the plain loss and hard mining, for both tuple losses.
program: reid_lightning
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, "${args_json}"]
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  base: {value: hdml}
  model.loss: {values: [n_pair, triplet]}
  variant:
    values:
      - {label: plain, model.synthesis: false}
      - {label: hard_mining, model.synthesis: false, model.mining: hard}
      - {label: hdml}
  seed_everything: {values: [66, 67, 68]}
