"""Devices, their sensors and health, and the fabric between them."""
