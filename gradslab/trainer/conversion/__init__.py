"""Conversion to and from Transformers' GPT-2 and Llama."""
