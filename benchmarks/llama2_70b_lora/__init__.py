"""Llama 2 70B, fine-tuned with LoRA on GovReport."""
