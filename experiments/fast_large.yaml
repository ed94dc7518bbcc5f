# `fast` for a GPU and thousands of identities. Its temperature is 1, since more data is overfitted less.
base: fast
model:
  encoder:
    class_path: FastEncoder
    init_args: {members: 3, points: 384, training_points: 384, width: 128, depth: 2, hidden: 512, dim: 128}
  head:
    class_path: CommitteeHead
    init_args: {hidden: 128, temperature: 1.0}
  lr: 5.0e-4
  weight_decay: 0.1
data:
  batch_size: 256
trainer:
  max_epochs: 400
