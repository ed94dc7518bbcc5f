description: Longer training of the Point-Transformer on Waymo.
program: reid_lightning
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, "${args_json}"]
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  base: {value: point_transformer}
  trainer.max_epochs: {values: [400, 800, 1600, 3200]}
