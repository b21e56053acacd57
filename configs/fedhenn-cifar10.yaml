# A row of FedHeNN's tables: CIFAR-10 over 100 clients with 2 classes each.
data:
  source: cifar10
  clients: 100
  samples: 50000
  split: {kind: classes, classes: 2}
model: fedhenn-cnn
methods: [local, fedavg, fedprox, fedrep, fedhenn]
