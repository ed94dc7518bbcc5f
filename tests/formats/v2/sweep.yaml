method: random
run_cap: 2
parameters:
  model.lr:
    min: 0.001
    max: 0.01
  model.encoder:
    value:
      class_path: FastEncoder
      init_args:
        points: 16
        training_points: 16
        width: 8
        hidden: 16
        dim: 8
        members: 1
  model.head:
    value:
      class_path: CommitteeHead
      init_args:
        hidden: 8
  data.sampler:
    value: in_batch
  data.batch_size:
    value: 8
  trainer.accelerator:
    value: cpu
  wandb:
    value: false
