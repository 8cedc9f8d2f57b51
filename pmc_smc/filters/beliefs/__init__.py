"""What a particle holds: a point, a Gaussian or a table. Only here do exact filters take their own way."""
