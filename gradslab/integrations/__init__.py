"""One-line adapters for Transformers, Accelerate and Lightning. Each imports its framework when used."""
