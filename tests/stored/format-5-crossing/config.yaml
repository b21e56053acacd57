data: {path: t.csv, client: site, label: y, test_share: 0.1}
methods: [auto]
train: {steps: 4, checkpoint_seconds: 0}
