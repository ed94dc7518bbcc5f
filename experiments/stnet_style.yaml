# The Point-Transformer with one-sided cross-attention as its head.
base: point_transformer
model:
  head: STNetHead
