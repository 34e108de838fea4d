"""Mutation–selection flows."""
