"""Integrations with transformers, optimum and PEFT."""
