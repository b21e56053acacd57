# Small clients with skewed labels, on the frozen features of an ImageNet network.
data:
  source: cifar10
  clients: 20
  samples: 5000
  split: {kind: dirichlet, alpha: 0.5}
  image_size: 128
model:
  backbone: timm:resnet18.a1_in1k
