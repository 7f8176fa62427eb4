# The paper's method in a few minutes: SSS, SVG, a fine-tuned generator and EAP, with small models.
# The bundled corpus is model-written, and far too small for its accuracy to mean much.
data:
  dataset: demo

augment:
  methods: [sss, svg]
  sss:
    datasets: [demo-facts]
    training: {epochs: 4, batch_size: 8}
  svg: {model: google/flan-t5-small, max_new_tokens: 40}

generator:
  model: google/flan-t5-small
  share: 0.5
  prompt: "A customer wrote: {text}\nExplain what kind of problem this is."
  max_new_tokens: 40
  training: {epochs: 4, batch_size: 8, learning_rate: 3e-4}

predictor:
  kind: eap
  model: sentence-transformers/all-MiniLM-L6-v2
  perturbation: {probability: 0.1}
  training: {epochs: 5, batch_size: 8}
