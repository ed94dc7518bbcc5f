# The paper's pretrained DeiT-Base.
base: deit_tiny
model:
  encoder.backbone: deit_base_distilled_patch16_224.fb_in1k
