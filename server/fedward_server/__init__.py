"""The coordinator. It never sees a record or a decryption key."""
