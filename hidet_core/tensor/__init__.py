"""Devices, storage, tensors and their creation."""
