"""One model's life: start its engine, check it, watch it, restart it and stop it."""
