"""Makes llama-server answer as the files of the model say, whichever build it is."""
