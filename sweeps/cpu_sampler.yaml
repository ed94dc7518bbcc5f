description: The three samplers, at equal steps and 128 crops a step.
program: reid_lightning
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, "${args_json}"]
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  base: {value: fast_small}
  variant:
    values:
      - {label: in_batch}
      - {label: algorithm_1, data.sampler: density, data.batch_size: 64}
      - {label: uniform, data.sampler: uniform, data.batch_size: 64}
  # The contrastive loss pairs up the whole batch, whatever the sampler.
  model.contrastive_weight: {value: 0.0}
  trainer.max_epochs: {value: -1}
  trainer.max_steps: {value: 1000}
  seed_everything: {values: [66, 67, 68]}
