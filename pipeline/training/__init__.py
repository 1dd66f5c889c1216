"""The one training loop, with its optimisers, schedules, checkpoints and back ends."""
