data: {path: t.csv, label: outcome, client: hospital}
model: {name: mlp, hidden: [4]}
methods: [centralized, auto]
train: {steps: 40, checkpoint_seconds: 0}
