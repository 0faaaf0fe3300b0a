"""EXIF data, FITS headers and other metadata of image files."""
