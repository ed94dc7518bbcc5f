description: Points per crop, in training and evaluation. The largest split each step into smaller batches.
program: reid_lightning
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, "${args_json}"]
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  base: {values: [point_transformer, dgcnn, pointnet]}
  variant:
    values:
      - {label: points_128, model.encoder.points: 128}
      - {label: points_160, model.encoder.points: 160}
      - {label: points_192, model.encoder.points: 192}
      - {label: points_224, model.encoder.points: 224}
      - {label: points_256, model.encoder.points: 256}
      - {label: points_512, model.encoder.points: 512}
      - {label: points_1024, model.encoder.points: 1024, data.batch_size: 512, trainer.accumulate_grad_batches: 2}
      - {label: points_2048, model.encoder.points: 2048, data.batch_size: 256, trainer.accumulate_grad_batches: 4}
