"""The models of one server: starts their engines, checks them, watches them, restarts and stops them."""
