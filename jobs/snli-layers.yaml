# NLI that shows which layers it relied on, on two cores. docs/results.md has its accuracy.
kind: layers

data:
  dataset: snli
  limit: {train: 10000, validation: 500}

layers:
  model: FacebookAI/roberta-base
  training: {epochs: 1, batch_size: 32}
