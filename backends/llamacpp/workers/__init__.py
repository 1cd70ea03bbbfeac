"""Programs that the llama.cpp backend runs as child processes."""
