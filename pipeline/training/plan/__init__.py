"""The plan of a run: its length, batch, schedule and shortcuts, and the parts that are built from them."""
