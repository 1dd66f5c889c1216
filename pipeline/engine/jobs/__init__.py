"""What happens inside the process of one job."""
