"""What a fit recorded, and its forms for people and programs."""
