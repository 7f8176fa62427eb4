# The paper's main claim, on the dataset where its gain is largest: do SSS and SVG beat Standard?
# Each adds up to 500 rows to a generator's 2,000. It takes hours on two cores, and resumes.
jobs:
  obqa: {file: ../obqa.yaml, seeds: [0, 1, 2], data.limit: {train: 2000, validation: 200}}
baselines: [standard]

settings:
  generator.model: google/flan-t5-small
  generator.max_new_tokens: 32
  predictor: {kind: entailment, model: null}
  augment.sss: {scorer_rows: 1200, candidates: 12000}
  augment.svg.engine.precision: int8

variants:
  standard: {}
  sss: {augment.methods: [sss]}
  svg: {augment.methods: [svg]}
