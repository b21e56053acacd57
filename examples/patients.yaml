data:
  path: patients.csv
  label: progression
  client: band
