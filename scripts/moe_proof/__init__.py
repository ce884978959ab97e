"""Holds the parts of FlashInfer's MoE module to the whole one, and runs the real layer."""
