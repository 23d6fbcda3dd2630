"""Labels of images, as folders, sidecars and tables declare them."""
