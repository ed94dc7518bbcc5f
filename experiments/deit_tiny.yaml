# Pretrained DeiT-Tiny with the paper's recipe.
model:
  encoder:
    class_path: ImageEncoder
    init_args: {backbone: deit_tiny_patch16_224.fb_in1k}
  head:
    class_path: RTMM
    init_args: {groups: 16, positions: false}
  lr: 1.0e-5
data:
  batch_size: 240
trainer:
  max_epochs: 200
