"""The GPT and Llama trainer, built on the public names of the library."""
