# The paper's Table 5, at its scale. It needs GPUs, vLLM and data.root.
output: runs/paper-table-5
jobs:
  ecqa: ../ecqa.yaml
  obqa: ../obqa.yaml
  comve: ../comve.yaml
  esnli: ../esnli.yaml
seeds: [0, 1, 2]  # Ours: the paper does not give their number.
baselines: [sss+eap, svg+eap]

settings:
  predictor: {kind: eap, perturbation: {probability: 0.2}}

variants:
  sss+eap: {augment.methods: [sss]}
  sss+eap-no-cross-attention: {augment.methods: [sss], predictor.cross_attention: false}
  svg+eap: {augment.methods: [svg]}
  svg+eap-no-cross-attention: {augment.methods: [svg], predictor.cross_attention: false}
