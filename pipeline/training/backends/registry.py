"""Back ends are imported by name, so that an edit to one changes no key of a run without it."""

KEYED = False

BACKENDS = {
    "torch": "pipeline.training.backends.torch_backend:TorchBackend",
    "mezo": "pipeline.training.backends.mezo:MezoBackend",
    "jax": "pipeline.training.backends.jax_backend:JaxBackend",
}
NATIVE = "pipeline.training.backends.native:NativeBackend"
"""It takes the place of `torch` where it can, and reads and writes the same checkpoints."""
