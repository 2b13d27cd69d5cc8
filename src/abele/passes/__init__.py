"""From a front end's forward pass to the routines of a step."""
