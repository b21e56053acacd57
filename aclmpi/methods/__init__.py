"""The methods: one short file each, and one line in the registry."""
