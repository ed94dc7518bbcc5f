description: The paper's main table on nuScenes, with every point and image model.
program: reid_lightning
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, "${args_json}"]
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  base:
    values: [pointnet, dgcnn, point_transformer, deit_tiny_random, deit_tiny_distilled, deit_base]
