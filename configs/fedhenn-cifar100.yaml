# A row of FedHeNN's tables: CIFAR-100 over 100 clients with 20 classes each.
data:
  source: cifar100
  clients: 100
  samples: 50000
  split: {kind: classes, classes: 20}
model: fedhenn-cnn-wide
methods: [local, fedavg, fedprox, fedrep, fedhenn]
