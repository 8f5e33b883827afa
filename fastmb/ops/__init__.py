"""Differentiable and ranking ops: checks, registration with torch, and the choice of kernel."""
