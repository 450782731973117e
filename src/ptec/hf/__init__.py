"""Models from Hugging Face as a source to compile, and text generation from a compiled language model."""

from ptec.hf.generation import generate
from ptec.hf.loading import load
from ptec.hf.source import Source

__all__ = ["Source", "generate", "load"]
