data: {path: t.csv, client: site, label: y}
methods: [auto]
plan: {groups: 1}
train: {steps: 6, checkpoint_seconds: 0}
