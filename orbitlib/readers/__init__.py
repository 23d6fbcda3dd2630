"""Readers of images and point clouds."""
