data: {path: t.csv, client: site, label: y}
methods: [fedavg]
fed: {rounds: 6}
privacy:
  epsilon: 8
  unit: client
  schema:
    dose: [0, 4]
    ward: [a, b]
    y: [0, 100]
