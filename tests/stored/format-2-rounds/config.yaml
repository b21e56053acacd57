data: {path: t.csv, label: outcome, client: hospital}
model: {name: mlp, hidden: [4]}
methods: [fedrep]
train: {checkpoint_seconds: 0}
fed: {rounds: 6, share: 0.5, epochs: 1}
