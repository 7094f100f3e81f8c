"""The model families, their architecture as read from config.json, and the model itself."""
