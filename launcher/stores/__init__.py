"""Where models come from. `table.py` lists the stores, and `model_store.py` says what each must do."""
