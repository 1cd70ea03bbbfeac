"""Kubernetes manifests that pin a plan."""
