"""The default solver: conditional gradient with local refinement, for several members at once."""
