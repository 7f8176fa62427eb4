# The hyperparameter search for the default recipe. It is scored on validation rows, and never on test rows.
# Each variant changes one thing in `eap`, which has no augmentation.
split: validation
jobs:
  esnli: ../esnli.yaml
  comve: ../comve.yaml
  # One explanation for each label costs three times as much, so layouts are compared on fewer rows.
  esnli-small: {file: ../esnli.yaml, data.limit: {train: 400, validation: 200}, generator.share: 0.4}
average: [esnli, comve]
baselines: [eap]

settings:
  data.limit.validation: 512
  augment.methods: []
  generator.engine.precision: bf16
  predictor: {kind: eap, perturbation: {probability: 0.1}, training: {epochs: 2}}

variants:
  eap: {}
  none: {jobs: &both [esnli, comve], predictor.explanations: none}
  none-longer:
    jobs: *both
    predictor: {explanations: none, training: &longer {epochs: 3, learning_rate: 1.0e-4}}
  standard: {jobs: *both, predictor: {kind: bp, perturbation: {probability: 0}}}
  bp+perturbation-0.3: {jobs: *both, predictor: {kind: bp, perturbation: {probability: 0.3}}}
  bp+lambda-0.25: {jobs: *both, predictor.kind: bp, augment.methods: [sss, svg]}
  longer: {jobs: *both, predictor.training: *longer}
  perturbation-0: {jobs: *both, predictor.perturbation.probability: 0}
  perturbation-0.3: {jobs: *both, predictor.perturbation.probability: 0.3}
  lambda-0.25: {jobs: *both, augment.methods: [sss, svg]}
  lambda-0.5: {jobs: [comve], augment: {methods: [sss, svg], sss: {ratio: 0.5}, svg: {ratio: 0.5}}}
  share-0.1: {jobs: *both, generator.share: 0.1}
  share-0.35: {jobs: [comve], generator.share: 0.35}
  shared: {jobs: &layouts [comve, esnli-small], generator: &shared {layout: shared, prompt: null}}
  shared+nile: {jobs: *layouts, generator: *shared, predictor.kind: nile}
