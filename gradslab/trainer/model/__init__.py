"""The GPT and Llama model."""
