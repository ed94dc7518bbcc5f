# The image half of `fusion` on its own.
base: fusion
model:
  encoder:
    class_path: ImageEncoder
    init_args: {backbone: resnet18.a1_in1k, image_px: 32}
  head: SymmetricMLP
