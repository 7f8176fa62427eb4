# The paper's Figure 5, on samples that fit two cores.
# A percentage of SSS's rows is replaced with random rows.
jobs:
  ecqa: ../ecqa.yaml
  obqa: ../obqa.yaml
  comve: ../comve.yaml
  esnli: ../esnli.yaml
seeds: [0, 1, 2]

settings:
  augment.methods: [sss]
  predictor: {kind: eap, perturbation: {probability: 0.1}}

variants:
  random-0: {augment.sss.random_share: 0}
  random-25: {augment.sss.random_share: 0.25}
  random-50: {augment.sss.random_share: 0.5}
  random-75: {augment.sss.random_share: 0.75}
  random-100: {augment.sss.random_share: 1}
