"""Bluetooth Low Energy: adverts, and the same TLS connections carried over GATT."""
