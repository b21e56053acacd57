data: {path: t.csv, client: site, label: y}
model:
  name: mlp
  hidden: [4]
methods: [fedrep]
fed: {rounds: 6, share: 0.7, epochs: 1}
train: {checkpoint_seconds: 0}
