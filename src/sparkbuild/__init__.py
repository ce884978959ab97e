"""Build patched vLLM images for the DGX Spark, and prove what is inside."""

DEFAULT_RECIPE = "qwen35-122b"
DEFAULT_PLATFORM = "linux/arm64"
DEFAULT_STACK = "vllm-0.34"
MODS_VARIABLE = "SPARKBUILD_MODS_DIR"
