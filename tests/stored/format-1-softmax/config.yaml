data: {path: t.csv, client: site, label: y}
model: squashed_nets:squashed
methods: [centralized]
train: {steps: 12}
