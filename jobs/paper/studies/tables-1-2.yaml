# The paper's Tables 1 and 2, at its scale. It needs GPUs, vLLM and data.root.
# Perturbation is part of the paper's EAP, so BP has none.
output: runs/paper-tables-1-2
jobs:
  ecqa: ../ecqa.yaml
  obqa: ../obqa.yaml
  comve: ../comve.yaml
  esnli: ../esnli.yaml
seeds: [0, 1, 2]  # Ours: the paper does not give their number.
baselines: [standard, none]

variants:
  none: {predictor.explanations: none}
  standard: {augment.methods: [], predictor: &bp {kind: bp, perturbation: {probability: 0}}}
  nile:
    jobs: [comve, esnli]
    augment.methods: []
    predictor: {kind: nile, perturbation: {probability: 0}}
  gold+bp: {predictor.explanations: gold, predictor: *bp}
  gold+eap: {predictor.explanations: gold, predictor: &eap {kind: eap, perturbation: {probability: 0.2}}}
  eda+bp: {augment.methods: [eda], predictor: *bp}
  eda+eap: {augment.methods: [eda], predictor: *eap}
  rep+bp: {augment.methods: [rep], predictor: *bp}
  rep+eap: {augment.methods: [rep], predictor: *eap}
  cr+bp: {augment.methods: [cr], predictor: *bp}
  cr+eap: {augment.methods: [cr], predictor: *eap}
  sss+bp: {augment.methods: [sss], predictor: *bp}
  sss+eap: {augment.methods: [sss], predictor: *eap}
  svg+bp: {augment.methods: [svg], predictor: *bp}
  svg+eap: {augment.methods: [svg], predictor: *eap}

faithfulness:
  variants: [standard, nile, sss+eap, svg+eap]
