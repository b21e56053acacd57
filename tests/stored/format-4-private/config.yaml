data: {path: t.csv, client: site, label: y, test_column: part}
methods: [local, auto]
train: {steps: 8}
privacy:
  epsilon: 8
  schema:
    dose: [0, 4]
    ward: [a, b]
    y: [0, 100]
