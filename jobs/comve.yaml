# ComVE on two cores, with a fine-tuned generator. docs/results.md has its accuracy.
# It needs data.root: the explanations are only in the authors' files.
data:
  dataset: comve
  limit: {train: 1100, validation: 200}

augment:
  methods: []  # Neither sss nor svg helped at this scale.
  sss: {datasets: [ecqa, obqa, esnli], scorer_rows: 400, candidates: 1500}

generator:
  model: google/flan-t5-base
  share: 0.18
  prompt: |-
    Which of the following sentences is nonsensical?
    Options:
    - Sentence A: "{sent0}"
    - Sentence B: "{sent1}"
    Let's think step by step.
  max_new_tokens: 40
  engine: {precision: int8}

predictor:
  kind: bp
  model: sentence-transformers/all-MiniLM-L6-v2
  training: {epochs: 2}
