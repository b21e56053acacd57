# Ding & Wang's ACLMM experiment on MNIST: 10 clients with 3 digits each.
data:
  source: mnist
  clients: 10
  samples: 2000
  test_samples: 500
  split: {kind: classes, classes: 3}
model: mnist-cnn
methods: [centralized, personalized, aclmm, auto]  # local diverges at this train.lr; give it 0.02
plan:
  groups: 3
  capacity: 10  # this and train.lr were chosen with data.evaluate=validation
train:
  lr: 0.05
