data: {path: t.csv, client: site, label: y}
model: frozen_nets:frozen
methods: [centralized, finetuned]
train: {steps: 12, finetune_steps: 4, checkpoint_seconds: 0}
