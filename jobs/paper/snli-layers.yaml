# The layer-attention paper's settings, on all of SNLI. It needs a GPU.
# "Ours" marks a value that the paper does not give.
output: runs/paper-snli-layers
kind: layers

data:
  dataset: snli

layers:
  model: FacebookAI/roberta-base  # The paper says RoBERTa, with 12 layers.
  max_input_tokens: 128
  depth_cost: null  # The paper has none.
  balance_labels: false
  probe_rows: 20000  # Ours.
  training:
    epochs: 6
    learning_rate: 1e-5
    new_layers_learning_rate: 1e-5
    weight_decay: 0  # Adam.
    batch_size: 32  # Ours, as are the schedule and the clipping.

resources:
  checkpoint_steps: 10000
