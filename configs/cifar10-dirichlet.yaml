# Ding & Wang's ACLMM experiment on CIFAR-10: 20 clients with Dirichlet labels, on 24×24 crops.
data:
  source: cifar10
  clients: 20
  samples: 5000
  crop: 24
  split: {kind: dirichlet, alpha: 0.5}
model: cifar-cnn
methods: [local, centralized, personalized, aclmm, auto]
plan:
  groups: 4
  capacity: 8  # this and train.lr were chosen with data.evaluate=validation
train:
  lr: 0.04
