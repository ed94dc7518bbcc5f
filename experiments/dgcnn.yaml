# The paper's DGCNN.
base: point_transformer
model:
  encoder: DGCNN
  head.groups: 16
