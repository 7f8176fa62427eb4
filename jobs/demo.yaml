# Route support messages to a team, with an explanation. Every model key is at its default.
# The bundled corpus is model-written, and far too small for its accuracy to mean much.
data:
  dataset: demo
