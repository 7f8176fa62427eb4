# The paper's Figure 5, at its scale. It needs GPUs, vLLM and data.root.
# A percentage of SSS's rows is replaced with random rows.
output: runs/paper-figure-5
jobs:
  ecqa: ../ecqa.yaml
  obqa: ../obqa.yaml
  comve: ../comve.yaml
  esnli: ../esnli.yaml
seeds: [0, 1, 2]  # Ours: the paper does not give their number.

settings:
  augment.methods: [sss]
  predictor: {kind: eap, perturbation: {probability: 0.2}}

variants:
  random-0: {augment.sss.random_share: 0}
  random-25: {augment.sss.random_share: 0.25}
  random-50: {augment.sss.random_share: 0.5}
  random-75: {augment.sss.random_share: 0.75}
  random-100: {augment.sss.random_share: 1}
