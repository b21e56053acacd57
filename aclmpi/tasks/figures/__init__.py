"""The figures by which tasks are checked. They need matplotlib, so tasks import them on use."""
