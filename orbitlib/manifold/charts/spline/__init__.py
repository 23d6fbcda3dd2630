"""A surface in three dimensions: charts whose heights are splines, blended where they overlap."""
