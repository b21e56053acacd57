# Both tables of the authors' ICML 2022 slides: the global models, and the personal ones.
# `local` and `auto` see about as many examples as FedAvg does.
title: FedHeNN (Makhija et al., ICML 2022)
experiments:
  cifar10-100x2:
    title: CIFAR-10, 100 clients with 2 classes each
    config: ../configs/fedhenn-cifar10.yaml
    short:
      [model=lenet, fed.rounds=35, fed.epochs=2, fed.batch=25, fed.lr=0.03, fed.alignment.size=100,
       train.batch=25]
    arms: &arms
      main:
        set: ["methods=fedavg,fedprox,fedrep,fedhenn"]
      eta-0:
        label: η = 0
        set: [methods=fedhenn, fed.alignment.eta=0]
      mixed:
        set: [methods=fedhenn-hetero, model=, &pair "models=[fedhenn-cnn, fedhenn-cnn-shallow]",
              fed.share=0.2]
        short: &small-pair [model=, "models=[lenet, lenet-shallow]", fed.share=0.1]
      mixed-eta-0:
        label: η = 0
        set: [methods=fedhenn-hetero, model=, *pair, fed.share=0.2, fed.alignment.eta=0]
        short: *small-pair
      local:
        set: [methods=local, train.steps=1500]
        short: [train.steps=140]
      auto:  # which picks one model and the label prior here
        set: [methods=auto, train.steps=150000]
        short: [train.steps=14000]
    published:
      fedavg: 44.29 ± 0.5
      fedprox: 53.8 ± 2.3
      fedhenn-global: 68.8 ± 2.1
      fedrep: 85.7 ± 0.4
      fedhenn: 94.7 ± 1.1
      fedhenn-hetero: 88.9 ± 0.35
    claims: &claims
      - {method: fedhenn-global, against: fedavg}
      - {method: fedhenn-global, against: fedprox}
      - {method: fedhenn, against: fedrep}
      - {method: fedhenn-hetero, against: fedrep}
      - {method: fedhenn, against: "fedhenn, η = 0"}
      - {method: fedhenn-hetero, against: "fedhenn-hetero, η = 0"}

  cifar10-100x5:
    title: CIFAR-10, 100 clients with 5 classes each
    config: ../configs/fedhenn-cifar10-100x5.yaml
    short: &briefer
      [model=lenet, fed.rounds=35, fed.epochs=1, fed.batch=25, fed.lr=0.03, fed.alignment.size=100,
       train.batch=25]
    arms:
      <<: *arms
      local:
        set: [methods=local, train.steps=1500]
        short: [train.steps=70]
      auto: &auto-briefer
        set: [methods=auto, train.steps=150000]
        short: [train.steps=7000]
    published:
      fedavg: 58.14 ± 0.7
      fedprox: 63.3 ± 2.0
      fedhenn-global: 70.19 ± 2.0
      fedrep: 72.4 ± 1.2
      fedhenn: 84.37 ± 1.5
      fedhenn-hetero: 73.01 ± 0.3
    claims: *claims

  cifar10-500x2:
    title: CIFAR-10, 500 clients with 2 classes each
    config: ../configs/fedhenn-cifar10-500x2.yaml
    short: *briefer
    arms: &arms-500
      <<: *arms
      local:
        set: [methods=local, train.steps=300]
        short: [train.steps=14]
      auto: *auto-briefer
    published:
      fedavg: 42.7 ± 0.4
      fedprox: 50.46 ± 1.4
      fedhenn-global: 65.4 ± 0.8
      fedrep: 78.9 ± 0.6
      fedhenn: 86.5 ± 0.9
      fedhenn-hetero: 82.02 ± 0.8
    claims: *claims

  cifar10-500x5:
    title: CIFAR-10, 500 clients with 5 classes each
    config: ../configs/fedhenn-cifar10-500x5.yaml
    short: *briefer
    arms: *arms-500
    published:
      fedavg: 56.8 ± 0.5
      fedprox: 55.2 ± 1.2
      fedhenn-global: 64.7 ± 0.7
      fedrep: 58.14 ± 0.21
      fedhenn: 73.32 ± 1.23
      fedhenn-hetero: 61.74 ± 0.6
    claims: *claims

  cifar100:
    title: CIFAR-100, 100 clients with 20 classes each
    config: ../configs/fedhenn-cifar100.yaml
    short:
      [model=lenet, fed.rounds=35, fed.epochs=2, fed.batch=25, fed.lr=0.03, fed.alignment.size=100,
       train.batch=25, data.samples=20000]
    arms:
      <<: *arms
      mixed:
        set: [methods=fedhenn-hetero, model=, &wide "models=[fedhenn-cnn-wide, fedhenn-cnn]",
              fed.share=0.2]
        short: *small-pair
      mixed-eta-0:
        label: η = 0
        set: [methods=fedhenn-hetero, model=, *wide, fed.share=0.2, fed.alignment.eta=0]
        short: *small-pair
      local:
        set: [methods=local, train.steps=1500]
        short: [train.steps=56]
      auto:
        set: [methods=auto, train.steps=150000]
        short: [train.steps=5600]
    published:
      fedavg: 28.6 ± 0.8
      fedprox: 27.3 ± 1.1
      fedhenn-global: 44.2 ± 0.7
      fedrep: 38.85 ± 0.9
      fedhenn: 62.89 ± 0.8
      fedhenn-hetero: 43.36 ± 0.2
    claims: *claims

  sent140:
    title: Sent140, 100 users
    config: ../configs/fedhenn-sent140.yaml
    note: With --short, users need only 3 training tweets, which is too few to compare with the paper.
    short: [data.min_size=3, fed.rounds=35, fed.epochs=2, fed.lr=0.1]
    arms:
      <<: *arms
      mixed:
        set: [methods=fedhenn-hetero, model=, &text "models=[lstm, mlp]", fed.share=0.2]
        short: [fed.share=0.1]
      mixed-eta-0:
        label: η = 0
        set: [methods=fedhenn-hetero, model=, *text, fed.share=0.2, fed.alignment.eta=0]
        short: [fed.share=0.1]
      local:
        set: [methods=local, train.steps=125]
        short: [train.steps=7, train.batch=4]
      auto:
        set: [methods=auto, train.steps=2500]
        short: [train.steps=700, train.batch=4]
    published:
      fedavg: 52.6 ± 0.4
      fedprox: 52.7 ± 1.0
      fedhenn-global: 52.7 ± 0.01
      fedrep: 69.8 ± 0.4
      fedhenn: 72.6 ± 0.3
      fedhenn-hetero: 71.5 ± 0.5
    claims: *claims
