description: The paper's main table on Waymo, with every point and image model.
program: reid_lightning
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, "${args_json}"]
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  variant:
    values:
      - {label: pointnet, base: pointnet, trainer.max_epochs: 400}
      - {label: dgcnn, base: dgcnn, trainer.max_epochs: 400}
      - {label: point_transformer, base: point_transformer, trainer.max_epochs: 400}
      - {label: deit_tiny_random, base: deit_tiny_random, trainer.max_epochs: 400, trainer.accumulate_grad_batches: 2}
      - {label: deit_tiny_distilled, base: deit_tiny_distilled, trainer.accumulate_grad_batches: 2}
      - {label: deit_base, base: deit_base, trainer.accumulate_grad_batches: 2}
