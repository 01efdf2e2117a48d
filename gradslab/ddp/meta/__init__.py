"""Gives a model that was built on the meta device its values, without ever holding it whole."""
