"""PEFT adapters, described as the merged model that they will become."""
