# Ding & Wang's clustering experiment on CIFAR-10: 4 groups of 5 clients, on 24×24 crops.
data:
  source: cifar10
  clients: 20
  samples: 5000
  sizes: 3
  min_size: 30
  crop: 24
  split: {kind: planted, groups: 4}
model: cifar-cnn
methods: [local, centralized, personalized, aclmm, aclc]
plan:
  groups: 4
train:
  lr: 0.04  # chosen with data.evaluate=validation
