"""Optimizers that treat a parameter as a matrix: Muon and SOAP."""
