# The paper's Figure 4 and Table 3, on samples that fit two cores.
jobs:
  ecqa: ../ecqa.yaml
  obqa: ../obqa.yaml
  comve: ../comve.yaml
  esnli: ../esnli.yaml

settings:
  predictor: {kind: bp, perturbation: {probability: 0}}

variants:
  standard: {augment.methods: []}
  sss: {augment.methods: [sss]}
  svg: {augment.methods: [svg]}

judge:
  pairs: [[sss, standard], [svg, standard], [sss, svg]]
  model: google/flan-t5-large
  rows: 200

reader:
  variants: [standard, sss, svg]
  model: google/flan-t5-large
  rows: 200
