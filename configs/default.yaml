# scikit-learn's bundled digits, dealt to 12 small clients in 3 groups that hold them rotated.
data:
  source: digits
  clients: 12
  samples: 600
  test_samples: 40
  split: {kind: dirichlet, alpha: 1}
  shift: {kind: rotation, angles: [0, 90, 180]}
methods: [local, centralized, personalized, aclmm, aclc, auto]
plan:
  divergence: conditional
  capacity: auto
