"""What the stages' `plan` functions share. It acts through the settings and inputs that it gives a job."""

KEYED = False
