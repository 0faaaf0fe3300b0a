"""Decoding and encoding of images, videos and frame directories. No other package calls a codec."""
