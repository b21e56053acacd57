# A row of FedHeNN's tables: Sent140, with 100 of its more active users.
data:
  source: sent140
  clients: 100
  min_size: 30
model: lstm
methods: [local, fedavg, fedprox, fedrep, fedhenn]
