"""Conversion to and from Transformers' GPT-2, Llama, Qwen2, Qwen3 and Mistral."""
