# The Point-Transformer at four times the width.
base: point_transformer
model:
  encoder.width: 4
  head.groups: 16
