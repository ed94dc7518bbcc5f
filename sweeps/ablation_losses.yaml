description: The matching loss alone, and with each auxiliary loss. `shape` needs data prepared with --shapes.
program: reid_lightning
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, "${args_json}"]
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  base: {value: point_transformer}
  variant:
    values:
      - {label: match_only}
      - {label: triplet, model.triplet_weight: 1.0}
      - {label: class, model.class_weight: 1.0}
      - {label: false_positive, model.false_positive_weight: 1.0}
      - {label: kl, model.kl_weight: 1.0}
      - {label: shape, model.shape_weight: 1.0}
