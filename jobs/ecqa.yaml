# ECQA on two cores, with a fine-tuned generator. docs/results.md has its accuracy.
data:
  dataset: ecqa
  limit: {train: 800, validation: 150, test: 500}

augment:
  methods: []  # Neither sss nor svg helped at this scale.
  sss: {datasets: [obqa, esnli], scorer_rows: 400, candidates: 1500}

generator:
  model: google/flan-t5-base
  prompt: |-
    {question}
    Options:
    {choices}
    Let's think step by step.
  max_new_tokens: 80
  engine: {precision: int8}
  training: {learning_rate: 5e-5}

predictor:
  kind: bp
  model: sentence-transformers/all-MiniLM-L6-v2
  training: {epochs: 2}
