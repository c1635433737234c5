"""One call of `fit`: what joins the loop to its data, its checkpoints and its logs."""
