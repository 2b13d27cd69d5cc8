"""The PopTorch front end. Its public names are in the `poptorch` package."""
