"""Kubernetes manifests that pin a plan, and service files for one machine."""
