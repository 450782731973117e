"""Models from Hugging Face as a source to compile, and text generation from a compiled language model."""

from ptec.hf.loading import load

__all__ = ["load"]
