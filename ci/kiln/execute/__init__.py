"""The main job: run a plan on a builder, and deliver wheels, images and a receipt."""
