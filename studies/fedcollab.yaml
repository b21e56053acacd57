# `centralized` stands beside the published FedAvg, and `auto` beside FedCollab itself.
title: FedCollab's settings (Bao et al., ICML 2023)
experiments:
  label:
    title: Label shift on Fashion-MNIST
    config: ../configs/fedcollab-label.yaml
    published: {local: 86.05, centralized: 46.64 (FedAvg), auto: 92.45 (FedCollab)}
    claims: &claims
      - {method: auto, against: local}
      - {method: auto, against: centralized}
  feature:
    title: Feature shift on CIFAR-10
    config: ../configs/fedcollab-feature.yaml
    published: {local: 38.65, centralized: 44.31 (FedAvg), auto: 52.61 (FedCollab)}
    claims: *claims
  concept:
    title: Concept shift on CIFAR-100
    config: ../configs/fedcollab-concept.yaml
    short: [model=lenet, train.steps=1000, "data.sizes=[1800, 120]"]
    published: {local: 29.82, centralized: 26.62 (FedAvg), auto: 40.94 (FedCollab)}
    claims: *claims
