seed: 0
data:
  source: table
  path: t.csv
  expect: []
  evaluate: test
  crop: null
  clients: 20
  samples: null
  test_samples: null
  sizes: equal
  min_size: 1
  split:
    kind: iid
    classes: 3
    alpha: 0.5
    groups: 3
    dominance: 0.9
  shift:
    kind: none
    groups: 4
    angles: []
  coarse: false
  task: auto
  label: y
  event: null
  client: site
  subject: null
  text: null
  tokens: null
  test_column: null
  test_share: 0.25
  ignore: []
  numeric: []
  categorical: []
  missing: []
  min_count: 2
  decimal: null
  header: true
  sheet: null
  match_case: false
  image_size: 32
model:
  name: mlp
  hidden:
  - 4
  pretrained: false
  layer: null
  backbone: null
models: []
methods:
- local
- auto
plan:
  groups: auto
  divergence: label-js
  given: null
  pooling: groups
  capacity: 6.0
  features: random
  solver: auto
  weights: closed-form
  planner: auto
  aclc:
    gamma: 1.0
    beta: 1.1
    t: 2.1
    epsilon: 0.25
train:
  steps: 12
  batch: 32
  optimizer: sgd
  lr: 0.05
  momentum: 0.9
  schedule: cosine
  weight_decay: auto
  gradient: sampled
  augment: []
  loss: null
  patience: null
  label_prior: false
  finetune_steps: 100
  finetune_lr: null
  evaluations: 10
  device: auto
  precision: fp32
  placement: fixed
  stack: false
  local_steps: 1
  overlap: false
  checkpoint_seconds: 0.0
fed:
  rounds: 100
  share: 0.1
  epochs: 10
  batch: 10
  lr: 0.01
  momentum: 0.5
  weight_decay: 0.0001
  mu: 0.01
  body_epochs: 1
  alignment:
    eta: 0.01
    schedule: sqrt
    kernel: linear
    path: null
    size: 1000
    batch: 32
    every: 4
    partners: false
privacy: null
disclosure:
  min_count: 5
