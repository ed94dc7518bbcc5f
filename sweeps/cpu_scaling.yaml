description: Longer training of `fast`.
program: reid_lightning
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, "${args_json}"]
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  base: {value: fast}
  trainer.max_epochs: {values: [200, 50, 12, 3]}
  seed_everything: {values: [66, 67, 68]}
