# Only augment: a checked rewrite for every explanation of e-SNLI's train split.
# On a cluster with GPUs and vLLM, there is an actor for each GPU.
kind: augment
data: {dataset: esnli}
augment:
  methods: [svg]
  svg: {ratio: null, attempts: 3}
output: runs/esnli-rewrites
