# The Point-Transformer with STNet's own head.
base: point_transformer
model:
  head:
    class_path: STNetHead
    init_args: {local: true}
