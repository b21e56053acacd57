data: {client: site, label: y, path: t.csv}
methods: [auto]
train: {checkpoint_seconds: 0, steps: 6}
