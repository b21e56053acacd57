# FedCollab's label shift: four types of five clients, ten of them large and ten tiny.
data:
  source: fashion-mnist
  clients: 20
  sizes: [2100, 14]
  test_samples: 350
  split:
    kind: planted
    dominance: 1
    groups:
      - {0: 0.5, 1: 1, 2: 1, 3: 1}
      - {1: 1, 2: 1, 3: 1, 4: 0.5}
      - {5: 0.5, 6: 1, 7: 1, 8: 1}
      - {6: 1, 7: 1, 8: 1, 9: 0.5}
model:
  name: mlp
  hidden: [200, 200]
methods: [local, centralized, true-groups, auto]
train:
  steps: 4000
  lr: 0.02
