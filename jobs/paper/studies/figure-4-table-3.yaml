# The paper's Figure 4 and Table 3, at its scale. It needs GPUs, vLLM and data.root.
# The paper's judges are GPT-4 and Claude 3 Sonnet: for a hosted judge, set judge.engine.name=openai,
# judge.endpoint.url and judge.model. Its second reader is Llama-2-7B.
output: runs/paper-figure-4-table-3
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
  model: mistralai/Mistral-7B-Instruct-v0.2
  engine: {name: vllm, precision: bf16}
  rows: 500

reader:
  variants: [standard, sss, svg]
  model: mistralai/Mistral-7B-Instruct-v0.2
  engine: {name: vllm, precision: bf16}
  rows: 500
