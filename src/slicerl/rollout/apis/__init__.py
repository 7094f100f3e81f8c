"""The HTTP protocols that the endpoint speaks, each a thin front on the one recorder."""
