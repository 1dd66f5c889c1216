"""What the Snakefile and the rules ask of snakelm."""
