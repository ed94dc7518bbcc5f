description: The Point-Transformer at one, two and four times its width, each trained equally long.
program: reid_lightning
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, "${args_json}"]
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  base: {values: [point_transformer, point_transformer_2m, point_transformer_7m]}
