"""Runs kernels, on threads of their own."""
