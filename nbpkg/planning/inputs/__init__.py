"""Read the planner's inputs: launch scripts, Hugging Face configs, tokenizers and training logs."""
