"""Back ends: what runs a step on a device."""
