# OpenBookQA on two cores, with a fine-tuned generator. docs/results.md has its accuracy.
data:
  dataset: obqa
  limit: {train: 1300, validation: 200}

augment:
  methods: []  # Neither sss nor svg helped at this scale.
  sss: {datasets: [ecqa, esnli], scorer_rows: 400, candidates: 1500}

generator:
  model: google/flan-t5-base
  share: 0.18
  prompt: |-
    {question}
    Options:
    {choices}
    Which science fact gives the answer?
  max_new_tokens: 40
  engine: {precision: int8}

predictor:
  kind: bp
  model: sentence-transformers/all-MiniLM-L6-v2
  training: {epochs: 2}
