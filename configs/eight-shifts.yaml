# Fashion-MNIST over 20 small clients. Override data.split and data.shift to choose a shift.
data:
  source: fashion-mnist
  clients: 20
  samples: 3000
  sizes: 3
  min_size: 30
  test_samples: 300
  split: dirichlet
  shift: rotation
model: mlp
methods: [local, centralized, finetuned, aclmm, personalized, auto]
plan:
  groups: 4
