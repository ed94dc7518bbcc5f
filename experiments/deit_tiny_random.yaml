# The paper's DeiT-Tiny from random weights, which has no distillation token.
base: deit_tiny
model:
  encoder.backbone: deit_tiny_patch16_224
  encoder.pretrained: false
trainer:
  max_epochs: 500
