"""What the trainer decides before its first step: the schedule, the kernels, the micro-batch and the defaults."""
