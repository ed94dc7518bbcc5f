description: CT3D's three decoders, by the 3D IoU of refined boxes. Needs data prepared with --context.
program: reid_lightning
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, "${args_json}"]
method: grid
metric: {name: val/iou_after, goal: maximize}
parameters:
  base: {value: ct3d_full}
  model.decoder: {values: [standard, channel_wise, extended]}
  seed_everything: {values: [66, 67, 68]}
