"""Everything around the loop: it joins the Trainer to its data, checkpoints and logs."""
