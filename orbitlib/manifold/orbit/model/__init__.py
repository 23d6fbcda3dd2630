"""What one orbit is made of: fields, an encoder and a decoder."""
