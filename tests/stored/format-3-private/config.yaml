data: {client: site, event: died, label: y, path: t.csv}
privacy:
  epsilon: 5
  schema:
    x0: &id001 [-4, 4]
    x1: *id001
    x2: *id001
    x3: *id001
    x4: *id001
    x5: *id001
    y: [0, 400]
