"""Build patched vLLM images for the DGX Spark, and prove what is inside."""

DEFAULT_RECIPE = "qwen35-122b"
