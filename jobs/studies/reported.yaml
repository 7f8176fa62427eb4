# The runs behind docs/results.md: a subset of the other studies, about an hour on two cores.
jobs:
  ecqa: {file: ../ecqa.yaml, data.limit.test: null}
  obqa: ../obqa.yaml
  comve: ../comve.yaml
  esnli: {file: ../esnli.yaml, seeds: [0, 1, 2], data.limit: {train: 1000, validation: 128}}
baselines: [standard, none]
average: [esnli, comve]

settings:
  generator.engine.precision: bf16

variants:
  none:
    predictor.explanations: none
    # On e-SNLI's validation rows the baseline improves with more training. On ComVE's, it does not.
    jobs: {esnli: {predictor.training: {epochs: 3, learning_rate: 1.0e-4}}, comve: {}, obqa: {}, ecqa: {}}
  direct: {jobs: [esnli], seeds: [0], predictor: {kind: direct, explanations: none}}
  standard: {augment.methods: [], predictor: &bp {kind: bp, perturbation: {probability: 0}}}
  default: {}
  sss+eap:
    jobs: [esnli]
    augment.methods: [sss]
    predictor: &eap {kind: eap, perturbation: {probability: 0.1}}
  svg+eap: {jobs: [esnli], augment.methods: [svg], predictor: *eap}
  sss+bp: {jobs: [esnli], seeds: [0], augment.methods: [sss], predictor: *bp}
  svg+bp: {jobs: [esnli], seeds: [0], augment.methods: [svg], predictor: *bp}
  eda+bp: {jobs: [esnli], seeds: [0], augment.methods: [eda], predictor: *bp}
  eda+eap: {jobs: [esnli], seeds: [0], augment.methods: [eda], predictor: *eap}
  rep+bp: {jobs: [esnli], seeds: [0], augment.methods: [rep], predictor: *bp}
  rep+eap: {jobs: [esnli], seeds: [0], augment.methods: [rep], predictor: *eap}
  cr+bp: {jobs: [esnli], seeds: [0], augment.methods: [cr], predictor: *bp}
  cr+eap: {jobs: [esnli], seeds: [0], augment.methods: [cr], predictor: *eap}
  gold+bp: {jobs: [esnli], seeds: [0], predictor.explanations: gold, predictor: *bp}
  gold+eap: {jobs: [esnli], seeds: [0], predictor.explanations: gold, predictor: *eap}
  sss+eap-no-cross-attention:
    {jobs: [esnli], seeds: [0], augment.methods: [sss], predictor: *eap, predictor.cross_attention: false}
  shuffled: {jobs: [esnli], seeds: [0], predictor.shuffle_explanations: true}
  shuffled-perturbed:
    {jobs: [esnli], seeds: [0], predictor: {shuffle_explanations: true, perturbation: {probability: 0.1}}}

faithfulness:
  variants: [default]
  rows: 1000

judge:
  pairs: [[sss+eap, standard], [svg+eap, standard]]
  model: google/flan-t5-large
  engine: {precision: bf16}
  rows: 100

reader:
  variants: [standard, sss+eap, svg+eap]
  model: google/flan-t5-base
  engine: {precision: bf16}
  rows: 200
