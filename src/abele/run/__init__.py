"""`abele run`: a command in which Poplar's custom ops build as Abele's. Nothing here loads torch unless it has to."""
