# Ding & Wang's ACLMM experiment on CIFAR-100: 50 clients with Dirichlet labels. It wants a GPU.
data:
  source: cifar100
  clients: 50
  samples: 20000
  split: {kind: dirichlet, alpha: 0.5}
model: resnet18
methods: [local, centralized, aclmm, auto]
plan:
  groups: 7
  capacity: auto
train:
  steps: 3000
