"""A language model as a JAX program, written as MaxText would write it.

`model` holds the public `Transformer`. The other modules fall into four groups:

- The model's sizes: `dimensions`, and `configs`, `architectures` and `checkpoint_types`, which read
  them from a Hugging Face `config.json`.
- The plan of a step, made without tracing: `setup`, `remat`, `arguments`, `splash_blocks`,
  `usual_mesh`, `builder` and `summary`.
- The steps: `training` and `serving`.
- Their parts: `layers`, `projections`, `attention`, `experts`, `matmuls` and `sharding`.
"""
