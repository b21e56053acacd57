# Ding & Wang's clustering experiment on CIFAR-100: 50 clients in 7 groups. It wants a GPU.
data:
  source: cifar100
  clients: 50
  samples: 20000
  sizes: 3
  min_size: 30
  split: {kind: planted, groups: 7}
model: resnet18
methods: [local, centralized, aclc, auto]
plan:
  groups: 7
  capacity: auto
train:
  steps: 3000
