# The paper's main model and recipe (its nuScenes length; on Waymo it trains for 400 epochs).
model:
  encoder: PointTransformer
  head: RTMM
trainer:
  max_epochs: 500
