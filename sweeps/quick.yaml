description: Our small point model with and without intensity, trained on the paper's listed pairs, and with HDML.
program: reid_lightning
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, "${args_json}"]
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  variant:
    values:
      - {label: fast, base: fast}
      - {label: fast_without_intensity, base: fast, data.intensity: false}
      - {label: fast_algorithm_1, base: fast, data.sampler: density, data.batch_size: 64}
      - {label: hdml, base: hdml}
  # A number of steps, so that the wait does not grow with the data.
  trainer.max_epochs: {value: -1}
  trainer.max_steps: {value: 2000}
