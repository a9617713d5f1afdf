"""What the model has to beat: a linear model, and the vanilla factorization machine."""
