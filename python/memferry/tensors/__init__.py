"""Model weights in the safetensors format."""
