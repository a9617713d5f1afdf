"""The best fixed model for a whole data set, with a certificate of how near to the best it is."""
