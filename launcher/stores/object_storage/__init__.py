"""Object storage, read through obstore. `bucket_store.py` has what the clouds share."""
