"""Checks that a backend computes the same outputs and gradients as eager."""
