# Small clients with three architectures, in four groups that permute the labels.
data:
  source: fashion-mnist
  clients: 20
  samples: 2000
  shift: permutation
models:
  - {name: mlp, hidden: [64]}
  - {name: mlp, hidden: [128, 32]}
  - {name: mlp, hidden: [32]}
methods: [local, fedhenn-hetero, aclmm, aclc, auto]
plan:
  divergence: conditional
  capacity: auto
fed:
  rounds: 20
  share: 1
  epochs: 2
  alignment: {partners: true}
