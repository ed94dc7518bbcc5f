description: Train on one data set and evaluate on another, without intensity, whose scale differs by sensor.
program: reid_lightning
command: ["${env}", "${interpreter}", -m, "${program}", fit, "--data.val_root=${envvar:VAL_DATA}",
  --config, "${args_json}"]
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  base: {values: [pointnet, dgcnn, point_transformer, fast]}
  data.intensity: {value: false}
