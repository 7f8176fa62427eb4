# e-SNLI on two cores, with a fine-tuned generator. docs/results.md has its accuracy.
data:
  dataset: esnli
  limit: {train: 1500, validation: 300, test: 1000}

augment:
  methods: []  # Neither sss nor svg helped at this scale.
  sss: {datasets: [ecqa, obqa], scorer_rows: 400, candidates: 1500}

generator:
  model: google/flan-t5-base
  # Close to the prompt template that Flan-T5 was tuned on.
  prompt: |-
    Premise: "{premise}"
    Hypothesis: "{hypothesis}"
    Does the premise entail the hypothesis?
    Options:
    - yes
    - it is not possible to tell
    - no
    Let's think step by step.
  max_new_tokens: 48
  engine: {precision: int8}
  training: {learning_rate: 5e-5}

predictor:
  kind: bp
  model: sentence-transformers/all-MiniLM-L6-v2
  training: {epochs: 2, learning_rate: 5e-5}
