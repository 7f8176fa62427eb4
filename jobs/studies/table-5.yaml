# The paper's Table 5, on samples that fit two cores.
jobs:
  ecqa: ../ecqa.yaml
  obqa: ../obqa.yaml
  comve: ../comve.yaml
  esnli: ../esnli.yaml
seeds: [0, 1, 2]
baselines: [sss+eap, svg+eap]

settings:
  predictor: {kind: eap, perturbation: {probability: 0.1}}

variants:
  sss+eap: {augment.methods: [sss]}
  sss+eap-no-cross-attention: {augment.methods: [sss], predictor.cross_attention: false}
  svg+eap: {augment.methods: [svg]}
  svg+eap-no-cross-attention: {augment.methods: [svg], predictor.cross_attention: false}
