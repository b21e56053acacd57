# FedCollab's concept shift: CIFAR-100's coarse labels, permuted for each of four types of client.
# Ten clients are large and ten small. It wants a GPU.
data:
  source: cifar100
  coarse: true
  clients: 20
  sizes: [2500, 120]
  test_samples: 500
  shift: permutation
model: resnet18
methods: [local, centralized, auto]
train:
  steps: 3000
