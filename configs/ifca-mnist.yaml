# A small version of IFCA's rotated MNIST: 10 full-batch steps a round.
data:
  source: mnist
  clients: 120
  samples: 24000
  shift: rotation
model: {name: mlp, hidden: [200]}
methods: [fedavg, ifca]
plan:
  groups: 4
fed:
  rounds: 30
  batch: 200
  lr: 0.1
  momentum: 0
  weight_decay: 0
