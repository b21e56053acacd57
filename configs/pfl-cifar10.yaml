# pfl-research's speed benchmark: FedAvg on CIFAR-10, dealt evenly to 1,000 clients.
data:
  source: cifar10
  clients: 1000
  samples: 50000
model: pfl-cnn
methods: [fedavg]
fed:
  rounds: 1500
  share: 0.05
  epochs: 1
  batch: 10
  lr: 0.1
  momentum: 0
  weight_decay: 0
