"""Back ends are imported by name, so that an edit to one changes no key of a run without it."""

KEYED = False

BACKENDS = {
    "torch": "pipeline.training.backends.torch_backend:TorchBackend",
    "mezo": "pipeline.training.backends.mezo:MezoBackend",
    "jax": "pipeline.training.backends.jax_backend:JaxBackend",
}
NATIVE = {
    "torch": "pipeline.training.backends.native:NativeBackend",
    "mezo": "pipeline.training.backends.native_mezo:NativeMezoBackend",
}
"""Each takes the place of that back end where it can, and reads and writes the same checkpoints."""
