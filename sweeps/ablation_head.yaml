description: RTMM against the paper's baseline heads, on the Point-Transformer.
program: reid_lightning
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, "${args_json}"]
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  variant:
    values:
      - {label: rtmm, base: point_transformer}
      - {label: concat, base: concat}
      - {label: stnet_style, base: stnet_style}
      - {label: stnet_original, base: stnet_original}
