description: Each tuple loss alone, with hard mining and with HDML; and HDML without each generator loss.
program: reid_lightning
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, "${args_json}"]
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  base: {value: hdml}
  variant:
    values:
      - {label: n_pair, model.synthesis: false}
      - {label: n_pair_hard, model.synthesis: false, model.mining: hard}
      - {label: n_pair_hdml}
      - {label: n_pair_hdml_no_recon, model.reconstruction_weight: 0.0}
      - {label: n_pair_hdml_no_soft, model.softmax_weight: 0.0}
      - {label: triplet, model.loss: triplet, model.synthesis: false}
      - {label: triplet_hard, model.loss: triplet, model.synthesis: false, model.mining: hard}
      - {label: triplet_hdml, model.loss: triplet}
  trainer.max_epochs: {value: 50}
  seed_everything: {values: [66, 67, 68]}
