# Ding & Wang's ACLMM experiment on FEMNIST: 20 writers, drawn by the seed.
data:
  source: femnist
  clients: 20
model: femnist-cnn
methods: [local, centralized, personalized, aclmm, auto]
plan:
  groups: 4
  capacity: 15  # chosen with data.evaluate=validation
