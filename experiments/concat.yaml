# The Point-Transformer with the concatenation baseline as its head.
base: point_transformer
model:
  head: ConcatHead
