# The paper's method and scale on e-SNLI, with its best variant there. It needs a GPU and vLLM.
# "Ours" marks a value that the paper does not give.
output: runs/paper-esnli
data:
  dataset: esnli

augment:
  methods: [svg]  # The paper uses one of sss and svg at a time.
  sss:
    datasets: [ecqa, obqa, comve]  # ComVE is not on the hub, so SSS needs data.root.
    model: FacebookAI/roberta-large  # Ours.
    freeze_encoder: false
    scorer_rows: 1200  # Ours.
    ratio: 0.25
    training: {epochs: 1, learning_rate: 1e-5, new_layers_learning_rate: 1e-4}  # Ours.
  svg:
    model: mistralai/Mistral-7B-Instruct-v0.2  # The release is ours.
    engine: {name: vllm, precision: bf16}
    meaning: {check: false}  # The paper has none.
    share: 0.5
    ratio: 0.25

generator:
  model: google/flan-t5-large
  layout: per-label
  share: 1  # The predictor trains on the generators' own rows.
  max_new_tokens: 128  # Ours.
  training: {epochs: 3, batch_size: 32, learning_rate: 1e-4}  # Ours.

predictor:
  balance_labels: false
  calibrate: false
  model: FacebookAI/roberta-large
  kind: eap
  max_input_tokens: 512  # Ours.
  perturbation: {probability: 0.2, decay: 0.5}  # The paper gives 0.1 to 0.3; the decay is ours.
  training: {epochs: 3, batch_size: 32, learning_rate: 1e-5, new_layers_learning_rate: 1e-4}  # Ours.

check:
  model: null  # The paper has none.
