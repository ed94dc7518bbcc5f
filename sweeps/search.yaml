description: A Bayesian search over the Point-Transformer's recipe, on held-out training scenes.
program: reid_lightning
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, "${args_json}"]
method: bayes
metric: {name: val/accuracy, goal: maximize}
run_cap: 40
early_terminate: {type: hyperband, min_iter: 2, eta: 2}
parameters:
  base: {value: point_transformer}
  # Tuning on a fold of the training scenes keeps the validation split unseen.
  data.fold: {value: 0}
  data.folds: {value: 5}
  model.lr: {distribution: log_uniform_values, min: 3.0e-5, max: 1.0e-3}
  model.weight_decay: {distribution: log_uniform_values, min: 1.0e-3, max: 0.3}
  model.rise: {distribution: uniform, min: 0.05, max: 0.5}
  data.batch_size: {values: [256, 512, 1024]}
