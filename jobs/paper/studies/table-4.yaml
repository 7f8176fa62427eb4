# The paper's Table 4, at its scale. It needs GPUs, vLLM and data.root.
# BP is trained with each row given another's explanation, and tested with each row's own.
output: runs/paper-table-4
jobs:
  ecqa: ../ecqa.yaml
  obqa: ../obqa.yaml
  comve: ../comve.yaml
  esnli: ../esnli.yaml
seeds: [0, 1, 2]  # Ours: the paper does not give their number.

settings:
  augment.methods: []
  predictor: {kind: bp, shuffle_explanations: true}

variants:
  unperturbed: {predictor.perturbation.probability: 0}
  perturbed: {predictor.perturbation.probability: 0.2}
