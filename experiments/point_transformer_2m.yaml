# The Point-Transformer at twice the width.
base: point_transformer
model:
  encoder.width: 2
