# The paper's PointNet.
base: point_transformer
model:
  encoder: PointNet
