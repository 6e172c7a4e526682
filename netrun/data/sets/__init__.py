"""The user's own data, of any kind that `--data` and a Data layer's `backend: AUTO` take."""
