# FedCollab's feature shift: CIFAR-10 at four angles, ten large clients and ten small.
data:
  source: cifar10
  clients: 20
  sizes: [2500, 340]
  test_samples: 500
  shift: {kind: rotation, angles: [-25, 25, 155, 205]}
model: small-cnn
methods: [local, centralized, auto]
train:
  steps: 1500
