# The paper's own pretrained DeiT-Tiny, which has a distillation token.
base: deit_tiny
model:
  encoder.backbone: deit_tiny_distilled_patch16_224.fb_in1k
