# The paper has figures and no tables, so there are no published numbers to list.
# Each arm's rate and steps were chosen with data.evaluate=validation; see docs/results.md.
title: Ding & Wang, NeurIPS 2022
experiments:
  mnist-classes:
    title: ACLMM on MNIST
    config: ../configs/mnist-classes.yaml
    arms:
      local: &mnist-local
        set: [methods=local, train.lr=0.02, train.steps=150]
      main: {}
      long: &mnist-long  # as many steps as the groups take together
        label: long
        set: [methods=centralized, train.steps=1500]
    claims:
      - &aclmm-beats {method: aclmm, against: centralized}
      - &aclmm-nears {method: aclmm, against: personalized, within: 1}
      - {method: aclmm, against: "centralized, long"}

  cifar10-dirichlet:
    title: ACLMM on CIFAR-10
    config: ../configs/cifar10-dirichlet.yaml
    arms:
      local: &cifar-local
        set: [methods=local, train.lr=0.01]
      main:
        set: ["methods=centralized,personalized,aclmm,auto"]
      long:  # 500 steps leave a CIFAR model far from trained
        label: long
        set: ["methods=centralized,aclmm", train.steps=2000, train.lr=0.02]
    claims:
      - *aclmm-beats
      - *aclmm-nears
      - {method: aclmm, against: "centralized, long"}
      - {method: "aclmm, long", against: "centralized, long"}

  femnist-writers:
    title: ACLMM on FEMNIST
    config: ../configs/femnist-writers.yaml
    arms:
      local:
        set: [methods=local, train.steps=150]
      main:
        set: ["methods=centralized,personalized,aclmm,auto"]
    claims: [*aclmm-beats, *aclmm-nears]

  cifar100-dirichlet:
    title: ACLMM on CIFAR-100
    config: ../configs/cifar100-dirichlet.yaml
    short: [model=lenet]
    arms:  # with --short, each method takes 10,500 steps over all its models
      local: &local-100 {set: [methods=local], short: [train.steps=210]}
      centralized: &centralized-100 {set: [methods=centralized], short: [train.steps=10500]}
      groups: {set: [methods=aclmm], short: [train.steps=1500]}
      auto: {set: [methods=auto], short: [train.steps=10500]}  # which picks one model here
    claims: [*aclmm-beats]

  mnist-planted:
    title: ACLC on MNIST
    config: ../configs/mnist-planted.yaml
    arms:
      local: *mnist-local
      main:
        set: ["methods=centralized,personalized,aclmm,aclc,auto"]
      long: *mnist-long
    claims:
      - &aclc-beats {method: aclc, against: centralized}
      - &aclc-nears {method: aclc, against: personalized, within: 1}
      - {method: aclc, against: "centralized, long"}

  cifar10-planted:
    title: ACLC on CIFAR-10
    config: ../configs/cifar10-planted.yaml
    arms:
      local: *cifar-local
      main:
        set: ["methods=centralized,personalized,aclc,auto"]
      long:
        label: long
        set: [methods=centralized, train.steps=2000, train.lr=0.02]
    claims:
      - *aclc-beats
      - *aclc-nears
      - {method: aclc, against: "centralized, long"}

  cifar100-planted:
    title: ACLC on CIFAR-100
    config: ../configs/cifar100-planted.yaml
    short: [model=lenet, data.samples=16000]
    arms:
      local: *local-100
      centralized: *centralized-100
      groups: {set: [methods=aclc], short: [train.steps=1500]}
      auto: {set: [methods=auto], short: [train.steps=1312]}  # 7 groups, and their start
    claims: [*aclc-beats]
