# One member of `fast`, briefly trained: for quick comparisons.
base: fast
model:
  encoder.members: 1
trainer:
  max_epochs: 50
