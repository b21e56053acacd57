model:
  name: mlp
  hidden: [4]
methods: [local, auto]
plan: {pooling: groups}
train: {steps: 12, checkpoint_seconds: 0}
data: {path: t.csv, client: site, label: y}
disclosure: {min_count: 5}
