# Ding & Wang's clustering experiment on MNIST: 3, 3 and 4 clients dominated by a few digits each.
data:
  source: mnist
  clients: 10
  samples: 2000
  sizes: 3
  min_size: 30
  test_samples: 500
  split:
    kind: planted
    groups: [[0, 1, 2], [3, 4, 5], [6, 7, 8, 9]]
    dominance: 0.98
model: mnist-cnn
methods: [local, centralized, personalized, aclmm, aclc]
plan:
  groups: 3
  capacity: 15  # this and train.lr were chosen with data.evaluate=validation
train:
  lr: 0.05
