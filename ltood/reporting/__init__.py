"""Tables, figures, HTML and W&B, all drawn from a run's results and the files beside them."""
