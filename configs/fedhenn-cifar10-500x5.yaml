# A row of FedHeNN's tables: CIFAR-10 over 500 clients with 5 classes each.
data:
  source: cifar10
  clients: 500
  samples: 50000
  split: {kind: classes, classes: 5}
model: fedhenn-cnn
methods: [local, fedavg, fedprox, fedrep, fedhenn]
