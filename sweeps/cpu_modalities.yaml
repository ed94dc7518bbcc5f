description: Points, image and both, with one recipe and equal steps. Needs data with images.
program: reid_lightning
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, "${args_json}"]
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  variant:
    values:
      - {label: fusion, base: fusion}
      - {label: image, base: resnet18}
      - {label: points, base: resnet18, model.encoder: FastEncoder}
  trainer.max_epochs: {value: -1}
  trainer.max_steps: {value: 250}
  seed_everything: {values: [66, 67, 68]}
