"""From the declarations of the stages and a config to keyed jobs, and which of them have to run."""
