description: ReID on a detector's boxes, as they are and refined by CT3D. Each folder has its own pairs.
program: reid_lightning
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, "${args_json}"]
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  base: {value: point_transformer}
  # The same scenes, prepared without and with --refiner. These may be links.
  data.root: {values: [data/detected, data/refined]}
